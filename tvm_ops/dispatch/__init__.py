"""From a problem to a plan to a loaded kernel, memoised."""

from tvm_ops.dispatch.recorder import note, record, recording
from tvm_ops.dispatch.solver import Solver, compile_ahead, forget, kernel_for, run_problem

__all__ = ["Solver", "compile_ahead", "forget", "kernel_for", "note", "record", "recording", "run_problem"]
