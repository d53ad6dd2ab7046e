"""Problem and plan in, machine code out.

A kernel library exports, in C:

    void tvm_ops_measure(const int64_t *extents, int64_t found[4]);
    int tvm_ops_pack(void *scratch, int threads, const int64_t *extents, const void *weight, void *packed);
    int tvm_ops_run(void *scratch, int threads, const int64_t *extents, void *input, ..., void *output, ...,
                    const void *packed);

`extents` are the call's `Problem.extents`, which must belong to the kernel's class. `found` gets the bytes
of the packed weight, of the shared scratch and of each thread's, and a rough count of operations. `scratch`
and `packed` are 64-byte aligned, and only a kernel with a weight packs. It takes the plain weight too, for
the results that it must sum term by term. The result is a `Status`, or -1 when Ctrl-C has stopped the kernel.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm

from tvm_ops.compiler.module import Module, module_of
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.kernels.stages.findings import FINDINGS_BYTES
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


@dataclass(frozen=True)
class CompiledKernel:
    """Object files to link in this order with the launcher, and the C declarations of what they export."""

    objects: tuple[bytes, ...]
    declarations: str


def _findings(role: str, packs: bool) -> str:
    """Sets %findings, and %packed to what follows them in the packed weight, which is the last operand."""
    words = f"<{FINDINGS_BYTES // 8} x double>"
    lines = [
        "%findings = getelementptr i8, ptr %last, i64 0" if role == "pack" else f"%findings = alloca {words}",
        f"%packed = getelementptr i8, ptr %last, i64 {FINDINGS_BYTES}",
    ]
    if packs and role != "pack":
        return "\n".join([*lines, f"%kept = load {words}, ptr %last", f"store {words} %kept, ptr %findings"])
    return "\n".join([*lines, f"store {words} zeroinitializer, ptr %findings"])


def _entry(symbol: str, role: str, names: list[str]) -> tuple[str, str]:
    """An exported function's definition for LLVM, and its declaration for C."""
    name, count, packs = f"{symbol}_{role}", len(names), names[-1] == "packed"
    leading = "".join(f"ptr %operand{position}, " for position in range(count - 1))
    passed = f"ptr %extents, {leading}ptr {'%packed' if packs else '%last'}, ptr %status, ptr %findings"
    definition = f"""
declare i32 @{name}_body({passed})
define i32 @{name}(ptr %scratch, i32 %threads, ptr %extents, {leading}ptr %last) {{
    {_findings(role, packs)}
    %status = alloca i32
    %measured = alloca [4 x i64]
    store i32 0, ptr %status
    call i32 @{symbol}_measure(ptr %extents, ptr %measured)
    %all = load [4 x i64], ptr %measured
    %shared = extractvalue [4 x i64] %all, 1
    %thread = extractvalue [4 x i64] %all, 2
    %work = extractvalue [4 x i64] %all, {0 if role == "pack" else 3}
    call void @tvm_ops_begin(ptr %scratch, i64 %shared, i64 %thread, i32 %threads, i64 %work)
    call i32 @{name}_body({passed})
    %found = load i32, ptr %status
    %result = call i32 @tvm_ops_end(i32 %found)
    ret i32 %result
}}
"""
    return (
        definition,
        f"int {name}(void *scratch, int threads, const int64_t *extents{', void *' * count});\n",
    )


def _object_code(module: Any, folder: str) -> bytes:
    module.write_to_file(f"{folder}/module.o", "o")
    return Path(folder, "module.o").read_bytes()


def _module(problem: Problem, plan: Plan, machine: Machine, symbol: str) -> Module:
    return module_of(problem, ALGORITHMS[plan.algorithm].build(problem, machine, plan.knobs), machine, symbol)


def compile_kernel(problem: Problem, plan: Plan, machine: Machine, symbol: str) -> CompiledKernel:
    return compiled(_module(problem, plan, machine, symbol), symbol)


def compiled(module: Module, symbol: str) -> CompiledKernel:
    source = f"{_PREAMBLE}declare i32 @{symbol}_measure(ptr, ptr)\n"
    declarations = f"void {symbol}_measure(const int64_t *extents, int64_t found[4]);\n"
    for role, operands in module.operands.items():
        definition, declaration = _entry(symbol, role, operands)
        source, declarations = source + definition, declarations + declaration
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "entries.ll").write_text(source)
        modules = (tvm.runtime.load_module(f"{folder}/entries.ll"), module.llvm)
        return CompiledKernel(tuple(_object_code(each, folder) for each in modules), declarations)


def assembly(problem: Problem, plan: Plan, machine: Machine) -> str:
    return str(_module(problem, plan, machine, "kernel").llvm.inspect_source("asm"))


def link(kernel: CompiledKernel, path: Path) -> None:
    """Makes a shared library that needs only libc, libm and the launcher."""
    with tempfile.TemporaryDirectory() as folder:
        files = {Path(folder, f"{number}.o"): code for number, code in enumerate(kernel.objects)}
        for file, content in files.items():
            file.write_bytes(content)
        toolchain.link([*files], path, needs=[launcher.SONAME])


def build_library(problem: Problem, plan: Plan, machine: Machine, path: Path) -> None:
    link(compile_kernel(problem, plan, machine, "tvm_ops"), path)
