"""Compiles a kernel to object files, for a library that is to hold it."""

from dataclasses import dataclass
from typing import Any

from tvm_ops.dispatch import compilation
from tvm_ops.dispatch.choice import choose_for, choose_for_class
from tvm_ops.export.bundle_manifest import Built
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import ISAS, MACHINES, Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import is_open

# The machines whose extra instructions a convolution in that type can use.
_EXTRA_MACHINES = {"int8": ("avx512_vnni", "avx2_vnni"), "bfloat16": ("avx512_bf16",)}


@dataclass(frozen=True)
class Linkable:
    built: Built
    parts: dict[str, Any]  # the fields of a CompiledKernel


def machines_for(problem: Problem, isas: tuple[str, ...]) -> list[Machine]:
    dtypes = {operand.dtype for operand in problem.inputs} if isinstance(problem, Conv) else set()
    names = {*ISAS, *(name for dtype in dtypes for name in _EXTRA_MACHINES.get(dtype, ()))}
    return [machine for machine in MACHINES.values() if machine.name in names and machine.isa in isas]


def build_kernel(problem: Problem, algorithm: str, machine: Machine, threads: int) -> Linkable:
    """The kernel that a call would run, or that of a class."""
    choose = choose_for_class if any(map(is_open, problem.extents)) else choose_for
    choice = choose(problem, machine, threads, algorithm)
    kernel = compilation.objects(choice.compiled_for, choice.plan, machine)
    source = choice.source.partition(",")[0]  # a record's path means nothing on another machine
    return Linkable(
        Built(kernel.symbol, choice.plan, ALGORITHMS[choice.plan.algorithm].family, source), vars(kernel)
    )
