"""oneDNN at its best: the primitive alone, on buffers that are already in the format that it runs on."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from tvm_ops import dnnl
from tvm_ops.machine.detection import host_machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pool
from tvm_ops.tuning.measurement_server import LoadedKernel
from tvm_ops.tuning.test_inputs import TestInputs


def _formats(problem: Problem) -> list[tuple[Problem, bool]]:
    """In oneDNN's own format and with channels last, each with whether oneDNN may reorder it."""
    if isinstance(problem, Conv):
        return [(problem, True), (replace(problem, x_layout="NDHWC", y_layout="NDHWC"), False)]
    if not isinstance(problem, Pool | Lrn):
        return []
    if isinstance(problem, Pool):  # its gradient reads a workspace, which the untimed first run fills
        problem = replace(problem, indices=False)
    wide = host_machine().isa == "avx512" and problem.channels % 16 == 0  # NCDHW is reordered to blocks of 8
    return [(replace(problem, layout=each), True) for each in ("NCDHW16c" if wide else "NCDHW", "NDHWC")]


def _is_declined(problem: Problem) -> bool:
    """Our backend refuses a long float32 weight gradient for its rounding, which need not stop a timing."""
    if isinstance(problem, Conv) and problem.contraction == "weights" and problem.x_dtype == "float32":
        problem = replace(problem, contraction="forward")
    return bool(dnnl.declines(problem))


def onednn_calls(problem: Problem, threads: int) -> list[Callable[[], object]]:
    """One for each format that oneDNN takes."""
    calls = []
    for each, reordered in _formats(problem):
        if not _is_declined(each):
            with contextlib.suppress(ValueError):  # it has no such primitive
                calls.append(_primitive(dnnl.Kernel(each, threads, reordered), TestInputs(each), threads))
    return calls


def _primitive(kernel: dnnl.Kernel, inputs: TestInputs, threads: int) -> Callable[[], object]:
    loaded = LoadedKernel(kernel, inputs, threads)
    loaded.run()
    return lambda: kernel.run(*loaded.run.args, primitive_only=True)
