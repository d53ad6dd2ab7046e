"""Normalisation and concatenation, both bound by memory."""

import math

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, P, Program
from tvm_ops.kernels.normalize.tiling import Rows
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div, round_up

_MOST_TASKS = 256  # four for each of 64 cores
_LEAST_TASK_BYTES, _LEAST_TASK_ROWS = 32 << 10, 32  # every task of a sum also writes a row of partial results
_STREAMED_FROM_BYTES = 16 << 20  # little of a larger result is still cached when the next kernel reads it


def _rows(planes: int, length: int, width: int, lanes: int, item_bytes: int) -> Rows:
    worthwhile = length // max(_LEAST_TASK_BYTES // item_bytes, _LEAST_TASK_ROWS * width)
    return Rows(planes, length, width, lanes, max(1, min(ceil_div(_MOST_TASKS, planes), worthwhile)))


class _MemoryBound(Algorithm[P]):
    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(_MOST_TASKS, {"memory": problem.nbytes / 8})


def _why_not_float(dtype: str) -> str | None:
    return None if dtype in ("float32", "float64") else "it takes only float32 and float64"


class RowNormalize(_MemoryBound[Normalize]):
    name = "row_normalize"
    solves = Normalize

    def declines(self, problem: Normalize, machine: Machine) -> str | None:
        if problem.layout not in ("NCDHW", "NDHWC"):
            return "it takes no blocked layout"
        if problem.groups < 1 or problem.channels % problem.groups:
            return "the groups must divide the channels"
        if problem.backward and problem.learnt_slopes:
            return "it has no gradient for learnt slopes"
        return _why_not_float(problem.dtype)

    def choices(self, problem: Normalize, machine: Machine, threads: int) -> Choices:
        """A forward pass often overwrites x, whose lines it has just loaded, so streaming would not pay."""
        large = problem.backward and problem.x.nbytes >= _STREAMED_FROM_BYTES
        return {"vectors": (2, 4, 1), "stream": (1, 0) if large else (0,)}

    def build(self, problem: Normalize, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.normalize.compute import normalize
        from tvm_ops.schedules.rows import schedule_rows

        item_bytes = ITEM_BYTES[problem.dtype]
        lanes, period = machine.lanes(item_bytes), problem.channels if problem.layout == "NDHWC" else 1
        width = round_up(knobs["vectors"] * lanes, math.lcm(period, lanes))
        length = problem.positions * period
        rows = _rows(problem.x.elements // length, length, width, lanes, item_bytes)
        return Program(schedule_rows(*normalize(problem, rows, bool(knobs["stream"])), lanes))
