"""The schedule of normalisation. The small launches between its two passes stay plain loops."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.elementwise import schedule_elementwise
from tvm_ops.schedules.loops import extent_of, loops_of, reduce_in_vectors, registers, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.normalize.cells import ChannelSums
    from tvm_ops.kernels.normalize.compute import NormalizeStages

_MAX_UNROLLED = 4  # vectors; the tables of a wider row would not stay in registers anyway


def schedule_normalize(stages: NormalizeStages) -> None:
    schedule_elementwise(stages.launches[-1], stages.rows.lanes, _MAX_UNROLLED)
    if stages.sums:
        _schedule_sums(stages.sums, stages.rows.lanes)


def _schedule_sums(sums: ChannelSums, lanes: int) -> None:
    schedule = sums.summing.schedule
    schedule_elementwise(sums.summing, lanes)
    running = loops_of(schedule, sums.running)
    vectors, lane = schedule.split(running.column, [None, lanes])
    schedule.reorder(running.turn, vectors, running.which, lane)
    registers(schedule, running.which, lane)
    if extent_of(schedule, vectors) <= _MAX_UNROLLED // 2:  # two sums, each twice as wide
        schedule.unroll(vectors)
    zero_before(schedule, sums.running, running.turn)
    reduce_in_vectors(sums.merging.schedule, sums.columns, lanes)
