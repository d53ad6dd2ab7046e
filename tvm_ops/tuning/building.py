"""Compiles candidates in the compiler's workers and through the kernel cache, so a winner is ready to use."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from tvm_ops.compiler import worker
from tvm_ops.dispatch import compilation
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan

_TIMEOUT_SECONDS = 60


def build_all(
    kernels: Sequence[tuple[Problem, Plan, Machine]], folder: Path, compilers: int | None
) -> list[Path | str]:
    """The library of each, or why there is none. Equal kernels share one."""
    paths = {kernel: folder / f"{uuid.uuid4().hex}.so" for kernel in kernels}
    jobs = [(*kernel, path) for kernel, path in paths.items()]
    errors = dict(zip(paths, worker.in_parallel(build, jobs, False, compilers), strict=True))
    return [errors[kernel] or paths[kernel] for kernel in kernels]


def build(problem: Problem, plan: Plan, machine: Machine, path: Path) -> str | None:
    """Writes the plan's library to the path, or returns why it could not."""
    try:
        library = compilation.library(problem, plan, machine, _TIMEOUT_SECONDS)[1]
    except (RuntimeError, TimeoutError) as error:
        return str(error)
    path.write_bytes(library)
    return None
