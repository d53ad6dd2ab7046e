"""What the schedules of convolutions share: moments, sums term by term, and a weight gradient's end."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.loops import (
    TRANSPOSED_ROWS,
    Loop,
    in_vectors,
    loops_of,
    micro_kernel,
    place,
    registers,
    transposed,
    zero_before,
)

if TYPE_CHECKING:
    from tvm_ops.kernels.conv.collection import Collection
    from tvm_ops.kernels.conv.moments import Moments
    from tvm_ops.kernels.conv.term_by_term import Borders, WholeGradient
    from tvm_ops.kernels.stages.axes import At, Stage


def schedule_moments(schedule: Schedule, moments: Moments) -> None:
    """`schedule` is that of the tasks that gather them."""
    in_vectors(schedule, loops_of(schedule, moments.cleared).filter, moments.lanes)
    schedule, loops = moments.launch.schedule, loops_of(moments.launch.schedule, moments.totals)
    schedule.reorder(loops.block, loops.power, loops.channel)
    in_vectors(schedule, loops.channel, moments.lanes)
    zero_before(schedule, moments.totals, loops.block)
    schedule, loops = moments.again.schedule, loops_of(moments.again.schedule, moments.stored_totals)
    schedule.reorder(loops.cell, loops.power, loops.channel)
    in_vectors(schedule, loops.channel, moments.lanes)
    zero_before(schedule, moments.stored_totals, loops.cell)


def schedule_borders(borders: Borders) -> None:
    schedule = borders.launch.schedule
    zero_before(
        schedule, borders.sums, place(schedule, borders.sums, loops_of(schedule, borders.result).filter).tap_d
    )


def _schedule_whole(gradient: WholeGradient) -> None:
    schedule = gradient.launch.schedule
    loops = loops_of(schedule, gradient.sums)
    schedule.reorder(*loops.each("position"), loops.row, loops.lane)
    registers(schedule, loops.row, loops.lane)
    zero_before(schedule, gradient.sums, loops.position_n)


def schedule_collection(collection: Collection) -> At:
    """Returns the loops of the stage that reads each round's total."""
    _schedule_whole(collection.term_by_term)
    if collection.merging:
        schedule = collection.merging.schedule
        result = loops_of(schedule, collection.merging.results[0])
        merged = place(schedule, collection.merged, None if collection.run_lanes else result.tap_w)
        schedule.reorder(merged.part, merged.lane)
        schedule.vectorize(merged.lane)
        if collection.run_lanes:
            quads, quad = schedule.split(result.lane, [None, TRANSPOSED_ROWS])
            vectors, lanes = schedule.split(result.place, [None, collection.run_lanes])
            schedule.reorder(quads, vectors, quad, lanes)
            transposed(schedule, quad, lanes)
        else:
            schedule.vectorize(result.lane)
    schedule = collection.summing.schedule
    loops = loops_of(schedule, collection.summing.results[0])
    if collection.windows:
        schedule.vectorize(place(schedule, collection.windows, loops.source_channel).lane)
        schedule.unroll(loops.piece)
        transposed(schedule, loops.lane, loops.place)
    else:
        schedule.vectorize(loops.lane)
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
