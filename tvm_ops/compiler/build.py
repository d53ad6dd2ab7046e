"""Problem and plan in, machine code out.

A kernel library exports, in C:

    const int64_t tvm_ops_sizes[3];   /* packed weight, shared scratch, scratch per thread, in bytes */
    int tvm_ops_pack(void *scratch, int threads, const void *weight, void *packed);   /* if it has a weight */
    int tvm_ops_run(void *scratch, int threads, void *input, ..., void *output, ...);

`scratch` and `packed` are 64-byte aligned. Both functions return 0, or 1 when they met a non-finite
value that they may have misplaced; the caller then runs the problem's literal plan instead.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from tvm_ops.algorithms.base import Program
from tvm_ops.algorithms.registry import ALGORITHMS
from tvm_ops.compiler.lower import Lowered, lower
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime.toolchain import run_c_compiler
from tvm_ops.schedules.machine import Machine

LAUNCH_SOURCE = Path(__file__).with_name("launch.c")


@dataclass(frozen=True)
class CompiledKernel:
    """Object files to link with launch.c, and the C that wraps them as <symbol>_sizes, _pack and _run."""

    objects: tuple[bytes, ...]
    wrapper: str
    packed_bytes: int
    shared_bytes: int
    thread_bytes: int
    reports_non_finite: bool


def _lower_all(program: Program, machine: Machine, symbol: str) -> dict[str, Lowered]:
    schedules = {"pack": program.pack, "run": program.run}
    return {
        role: lower(schedule, machine, f"{symbol}_{role}_body")
        for role, schedule in schedules.items()
        if schedule is not None
    }


def _wrapper(name: str, function: Lowered, shared_bytes: int, thread_bytes: int) -> str:
    operands = [f"operand{position}" for position in range(len(function.operand_bytes))]
    arguments = [*operands, "&status"] if function.takes_status else operands
    return f"""
int {name}_body({", ".join("void *" for _ in arguments)});
int {name}(void *scratch, int threads, {", ".join(f"void *{operand}" for operand in operands)}) {{
    int32_t status = TVM_OPS_DONE;
    tvm_ops_begin(scratch, {shared_bytes}, {thread_bytes}, threads);
    {name}_body({", ".join(arguments)});
    return status;
}}
"""


def compile_program(program: Program, machine: Machine, symbol: str) -> CompiledKernel:
    functions = _lower_all(program, machine, symbol)
    packed = functions["pack"].operand_bytes[1] if "pack" in functions else 0
    shared = max(function.shared_bytes for function in functions.values())
    thread = max(function.thread_bytes for function in functions.values())
    wrapper = f'#include "launch.h"\nconst int64_t {symbol}_sizes[3] = {{{packed}, {shared}, {thread}}};\n'
    objects = []
    with tempfile.TemporaryDirectory() as folder:
        for role, function in functions.items():
            wrapper += _wrapper(f"{symbol}_{role}", function, shared, thread)
            function.module.write_to_file(f"{folder}/{role}.o", "o")
            objects.append(Path(folder, f"{role}.o").read_bytes())
    reports = any(function.takes_status for function in functions.values())
    return CompiledKernel(tuple(objects), wrapper, packed, shared, thread, reports)


def _program(problem: Problem, plan: Plan, machine: Machine) -> Program:
    return ALGORITHMS[plan.algorithm].build(problem, machine, plan.knobs)


def compile_kernel(problem: Problem, plan: Plan, machine: Machine, symbol: str) -> CompiledKernel:
    return compile_program(_program(problem, plan, machine), machine, symbol)


def assembly(problem: Problem, plan: Plan, machine: Machine) -> str:
    """The run function's assembly."""
    return str(lower(_program(problem, plan, machine).run, machine, "run").module.inspect_source("asm"))


def link(kernel: CompiledKernel, path: Path) -> None:
    """Makes a shared library that needs only libc, libm and OpenMP."""
    with tempfile.TemporaryDirectory() as folder:
        files = {Path(folder, f"{number}.o"): code for number, code in enumerate(kernel.objects)}
        files[Path(folder, "wrapper.c")] = kernel.wrapper.encode()
        for file, content in files.items():
            file.write_bytes(content)
        # Symbols bind inside the library, since every kernel library defines the same names.
        options = ("-shared", "-fPIC", "-O1", "-s", "-fopenmp", "-Wl,-Bsymbolic")
        run_c_compiler(*options, f"-I{LAUNCH_SOURCE.parent}", LAUNCH_SOURCE, *files, "-lm", "-o", path)


def build_library(problem: Problem, plan: Plan, machine: Machine, path: Path) -> None:
    link(compile_kernel(problem, plan, machine, "tvm_ops"), path)
