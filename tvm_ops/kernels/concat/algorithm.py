"""Concatenation, which memory bounds."""

from tvm_ops.kernels.algorithm import Choices, Program
from tvm_ops.kernels.normalize.algorithm import (
    _LEAST_TASK_BYTES,
    _STREAMED_FROM_BYTES,
    _MemoryBound,
    _why_not_float,
)
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div


class RowConcat(_MemoryBound[Concat]):
    name = "row_concat"
    solves = Concat

    def declines(self, problem: Concat, machine: Machine) -> str | None:
        return _why_not_float(problem.dtype)

    def choices(self, problem: Concat, machine: Machine, threads: int) -> Choices:
        whole_lines = all(count * ITEM_BYTES[problem.dtype] % LINE_BYTES == 0 for count in problem.channels)
        return {"stream": (1, 0) if whole_lines and problem.whole.nbytes >= _STREAMED_FROM_BYTES else (0,)}

    def build(self, problem: Concat, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.concat.compute import concat
        from tvm_ops.schedules.rows import schedule_concat

        item_bytes = ITEM_BYTES[problem.dtype]
        lanes = machine.lanes(item_bytes)
        positions = ceil_div(_LEAST_TASK_BYTES, sum(problem.channels) * item_bytes)
        return Program(schedule_concat(*concat(problem, lanes, positions, bool(knobs["stream"])), lanes))
