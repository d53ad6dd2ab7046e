"""From a problem to a plan to a loaded kernel, memoised."""

from tvm_ops.dispatch.precompile import compile_ahead, expect_compiling
from tvm_ops.dispatch.recorder import note, record, recording
from tvm_ops.dispatch.solver import Solver, forget, kernel_for, run_problem

__all__ = [
    "Solver",
    "compile_ahead",
    "expect_compiling",
    "forget",
    "kernel_for",
    "note",
    "record",
    "recording",
    "run_problem",
]
