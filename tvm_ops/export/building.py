"""Compiles a kernel to object files, for a library that is to hold it."""

import hashlib
import pickle
from dataclasses import dataclass
from typing import Any

from tvm_ops.compiler import worker
from tvm_ops.dispatch.choice import choose_for, choose_for_class, kernel_key
from tvm_ops.export.bundle_manifest import Built
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import ISAS, MACHINES, Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import is_open
from tvm_ops.runtime import cache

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
    subject = (choice.compiled_for, choice.plan, machine)
    key = kernel_key(*subject)
    symbol = "tvm_ops_" + hashlib.sha256(key.encode()).hexdigest()[:16]
    if found := cache.read(key, ".objects"):
        parts = pickle.loads(found[1])
    else:
        parts = worker.call_in_worker(f"{worker.__name__}:kernel_parts", *subject, symbol)
        cache.write(key, ".objects", pickle.dumps(parts))
    source = choice.source.partition(",")[0]  # a record's path means nothing on another machine
    return Linkable(Built(symbol, choice.plan, ALGORITHMS[choice.plan.algorithm].family, source), parts)
