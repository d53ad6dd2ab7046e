"""What the schedules of convolutions share: moments, and the end of a weight gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.loops import Loop, in_vectors, loops_of, micro_kernel, place, registers, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.conv.collection import Collection
    from tvm_ops.kernels.conv.moments import Moments
    from tvm_ops.kernels.stages.axes import At, Stage


def schedule_moments(schedule: Schedule, moments: Moments) -> None:
    """`schedule` is that of the tasks that gather them."""
    in_vectors(schedule, loops_of(schedule, moments.cleared).filter, moments.lanes)
    schedule, loops = moments.launch.schedule, loops_of(moments.launch.schedule, moments.totals)
    schedule.reorder(loops.block, loops.power, loops.channel)
    in_vectors(schedule, loops.channel, moments.lanes)
    zero_before(schedule, moments.totals, loops.block)


def schedule_collection(collection: Collection) -> At:
    """Returns the loops of the stage that reads each round's total."""
    if collection.merging:
        schedule = collection.merging.schedule
        result = loops_of(schedule, collection.merging.results[0])
        merged = place(schedule, collection.merged, result.tap_w)
        schedule.reorder(merged.part, merged.lane)
        schedule.vectorize(merged.lane)
        schedule.vectorize(result.lane)
    loops = loops_of(collection.summing.schedule, collection.summing.results[0])
    collection.summing.schedule.vectorize(loops.lane)
    return loops


def sum_round(schedule: Schedule, total: Stage, sums: Stage, under: Loop) -> tuple[At, Loop]:
    """Sums a block in a register tile, then adds that to the round's total.

    Returns the total's loops, and the first loop over the register tile's steps.
    """
    loops = place(schedule, total, under)
    schedule.reorder(loops.block, *(loops[axis] for axis in total.axes if axis != "round"))
    steps = micro_kernel(schedule, sums, loops.row_tile)
    registers(schedule, loops.row, loops.column, loops.lane)
    return loops, steps[0]
