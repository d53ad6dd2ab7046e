"""Compiles candidates in the compiler's workers and through the kernel cache, so a winner is ready to use."""

import signal
from pathlib import Path

from tvm_ops.compiler import worker
from tvm_ops.dispatch.choice import kernel_key
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime import cache

_TIMEOUT_SECONDS = 60


def build(problem: Problem, plan: Plan, machine: Machine, path: Path) -> str | None:
    """Writes the plan's library to the path, or returns why it could not."""
    key = kernel_key(problem, plan, machine)
    if found := cache.read(key, ".so"):
        library = found[1]
    else:
        try:
            library = worker.call_in_worker(f"{__name__}:{build_or_die.__name__}", problem, plan, machine)
        except RuntimeError as error:
            return str(error)
        cache.write(key, ".so", library)
    path.write_bytes(library)
    return None


def build_or_die(problem: Problem, plan: Plan, machine: Machine) -> bytes:
    """Runs in a worker, which the alarm ends even while it is inside LLVM."""
    signal.alarm(_TIMEOUT_SECONDS)
    try:
        return worker.library_bytes(problem, plan, machine)
    finally:
        signal.alarm(0)
