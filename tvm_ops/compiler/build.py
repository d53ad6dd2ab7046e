"""Problem and plan in, machine code out.

A kernel library exports, in C:

    const int64_t tvm_ops_sizes[3];   /* packed weight, shared scratch, scratch per thread, in bytes */
    int tvm_ops_pack(void *scratch, int threads, const void *weight, void *packed);   /* if it has a weight */
    int tvm_ops_run(void *scratch, int threads, void *input, ..., void *output, ...);

`scratch` and `packed` are 64-byte aligned. Both functions return 0, or 1 when they met a non-finite
value that they may have misplaced; the caller then runs the problem's literal plan instead. They return -1
when Ctrl-C has stopped them.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm

from tvm_ops.compiler.lower import Lowered, lower
from tvm_ops.kernels.algorithm import Program
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime import launcher, toolchain

# The entry points are written in LLVM's language, since TVM compiles that in 3 ms and gcc needs 100 for C.
# TVM's own definition of the pointer is weak and null, so this one wins by being linked first.
_PREAMBLE = """
target triple = "x86_64-linux-gnu"
declare void @tvm_ops_begin(ptr, i64, i64, i32, i64)
declare i32 @tvm_ops_end(i32)
declare i32 @tvm_ops_launch(ptr, ptr, i32)
@__TVMBackendParallelLaunch = weak hidden global ptr @tvm_ops_launch
"""
_MOST_WORK = 2**63 - 1


@dataclass(frozen=True)
class CompiledKernel:
    """Object files to link in this order with the launcher, and the C declarations of what they export."""

    objects: tuple[bytes, ...]
    declarations: str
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


def _entry(name: str, function: Lowered, shared_bytes: int, thread_bytes: int, work: int) -> tuple[str, str]:
    """An exported function's definition for LLVM, and its declaration for C."""
    operands = [f"ptr %operand{position}" for position in range(len(function.operand_bytes))]
    arguments = ", ".join([*operands, "ptr %status"] if function.takes_status else operands)
    definition = f"""
declare i32 @{name}_body({arguments})
define i32 @{name}(ptr %scratch, i32 %threads, {", ".join(operands)}) {{
    %status = alloca i32
    store i32 0, ptr %status
    call void @tvm_ops_begin(ptr %scratch, i64 {shared_bytes}, i64 {thread_bytes}, i32 %threads, i64 {work})
    call i32 @{name}_body({arguments})
    %found = load i32, ptr %status
    %result = call i32 @tvm_ops_end(i32 %found)
    ret i32 %result
}}
"""
    return definition, f"int {name}(void *scratch, int threads{', void *' * len(operands)});\n"


def _object_code(module: Any, folder: str) -> bytes:
    module.write_to_file(f"{folder}/module.o", "o")
    return Path(folder, "module.o").read_bytes()


def _program(problem: Problem, plan: Plan, machine: Machine) -> Program:
    return ALGORITHMS[plan.algorithm].build(problem, machine, plan.knobs)


def compile_kernel(problem: Problem, plan: Plan, machine: Machine, symbol: str) -> CompiledKernel:
    functions = _lower_all(_program(problem, plan, machine), machine, symbol)
    packed = functions["pack"].operand_bytes[1] if "pack" in functions else 0
    shared = max(function.shared_bytes for function in functions.values())
    thread = max(function.thread_bytes for function in functions.values())
    work = {"pack": packed, "run": min(int(problem.flops + problem.nbytes), _MOST_WORK)}
    source = f"{_PREAMBLE}@{symbol}_sizes = constant [3 x i64] [i64 {packed}, i64 {shared}, i64 {thread}]\n"
    declarations = f"extern const int64_t {symbol}_sizes[3];\n"
    for role, function in functions.items():
        definition, declaration = _entry(f"{symbol}_{role}", function, shared, thread, work[role])
        source, declarations = source + definition, declarations + declaration
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "entries.ll").write_text(source)
        modules = [tvm.runtime.load_module(f"{folder}/entries.ll"), *(f.module for f in functions.values())]
        objects = tuple(_object_code(module, folder) for module in modules)
    reports = any(function.takes_status for function in functions.values())
    return CompiledKernel(objects, declarations, packed, shared, thread, reports)


def assembly(problem: Problem, plan: Plan, machine: Machine) -> str:
    """The run function's assembly."""
    return str(lower(_program(problem, plan, machine).run, machine, "run").module.inspect_source("asm"))


def link(kernel: CompiledKernel, path: Path) -> None:
    """Makes a shared library that needs only libc, libm and the launcher."""
    with tempfile.TemporaryDirectory() as folder:
        files = {Path(folder, f"{number}.o"): code for number, code in enumerate(kernel.objects)}
        for file, content in files.items():
            file.write_bytes(content)
        toolchain.link([*files], path, needs=[launcher.SONAME])


def build_library(problem: Problem, plan: Plan, machine: Machine, path: Path) -> None:
    link(compile_kernel(problem, plan, machine, "tvm_ops"), path)
