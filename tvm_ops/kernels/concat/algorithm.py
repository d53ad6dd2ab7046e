"""Concatenation, which memory bounds."""

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program, streamed_if_over
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div, divides

_TASK_BYTES = 32 << 10


class RowConcat(Algorithm[Concat]):
    name = "row_concat"
    solves = Concat

    def declines(self, problem: Concat, machine: Machine) -> str | None:
        return None if problem.dtype in ("float32", "float64") else "it takes only float32 and float64"

    def choices(self, problem: Concat, machine: Machine, threads: int) -> Choices:
        whole_lines = all(
            divides(LINE_BYTES, count * ITEM_BYTES[problem.dtype]) for count in problem.channels
        )
        large = float(problem.whole.nbytes) >= machine.last_level_bytes
        streamed = streamed_if_over(problem.whole.nbytes, machine.streamed_bytes)
        return {"streamed": streamed if whole_lines and large else (0,)}

    def estimate(self, problem: Concat, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(ceil_div(problem.whole.nbytes, _TASK_BYTES), {"memory": problem.nbytes / 8})

    def build(self, problem: Concat, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.concat.compute import concat_launch
        from tvm_ops.kernels.stages.markers import outgrows
        from tvm_ops.schedules.concat import schedule_concat

        item_bytes = ITEM_BYTES[problem.dtype]
        streamed = outgrows(problem.whole.nbytes, machine.streamed_bytes) if knobs["streamed"] else False
        launch = concat_launch(problem, ceil_div(_TASK_BYTES, sum(problem.channels) * item_bytes), streamed)
        schedule_concat(launch, machine.lanes(item_bytes))
        return Program([launch])
