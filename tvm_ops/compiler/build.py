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

dispatch/compilation.py shares out the steps of a build among workers: a kernel's outline, and each launch.
"""

import tempfile
from typing import Any

import tvm

from tvm_ops.compiler.entries import Entries
from tvm_ops.compiler.linking import CompiledKernel
from tvm_ops.compiler.module import launch_module
from tvm_ops.kernels.algorithm import Launches
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan

Outline = tuple[CompiledKernel, dict[str, str]]  # a kernel without its launches, and their text by symbol


def _launches(problem: Problem, plan: Plan, machine: Machine) -> Launches:
    return ALGORITHMS[plan.algorithm].build(problem, machine, plan.knobs)


def outline(problem: Problem, plan: Plan, machine: Machine) -> Outline:
    return outline_of_launches(problem, _launches(problem, plan, machine), machine)


def outline_of_launches(problem: Problem, launches: Launches, machine: Machine) -> Outline:
    entries = Entries(problem, launches, machine)
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        print(entries.source, file=file, flush=True)
        objects = {entries.symbol: _object_code(tvm.runtime.load_module(file.name))}
    return CompiledKernel(entries.symbol, objects, entries.declarations), entries.launches


def launch_object(text: str, machine: Machine) -> bytes:
    return _object_code(launch_module(text, machine))


def _object_code(module: Any) -> bytes:
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        module.write_to_file(file.name, "o")
        return file.read()


def assembly(problem: Problem, plan: Plan, machine: Machine) -> str:
    return assembly_of_launches(problem, _launches(problem, plan, machine), machine)


def assembly_of_launches(problem: Problem, launches: Launches, machine: Machine) -> str:
    texts = Entries(problem, launches, machine).launches.values()
    return "".join(str(launch_module(text, machine).inspect_source("asm")) for text in texts)
