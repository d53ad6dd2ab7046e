"""The schedule of sums over a volume."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.elementwise import schedule_elementwise
from tvm_ops.schedules.loops import loops_of, place, tabulate, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.sums.compute import BlockSums


def schedule_sums(sums: BlockSums) -> None:
    for launch in sums.launches:
        schedule_elementwise(launch)
    schedule = sums.launches[0].schedule
    lanes = loops_of(schedule, sums.lanes)
    schedule.reorder(lanes.turn, lanes.vector, lanes.lane)
    schedule.vectorize(lanes.lane)
    block = place(schedule, sums.blocks, lanes.turn)
    schedule.reorder(block.rows, block.vector, block.lane)
    schedule.vectorize(block.lane)
    tabulate(schedule, sums.places, lanes.turn)
    zero_before(schedule, sums.blocks, block.rows)
    zero_before(schedule, sums.lanes, lanes.turn)
    for merging in sums.launches[1:]:
        total = loops_of(merging.schedule, sums.total)
        merging.schedule.reorder(total.part, total.vector, total.lane)
        merging.schedule.vectorize(total.lane)
        zero_before(merging.schedule, sums.total, total.part)
