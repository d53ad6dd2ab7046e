"""Schedules of the direct contractions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.conv import schedule_borders, schedule_collection, schedule_moments, sum_round
from tvm_ops.schedules.loops import (
    Loop,
    fetch_under,
    loops_of,
    micro_kernel,
    place,
    registers,
    tabulate,
    transposed,
    zero_before,
)
from tvm_ops.schedules.staging import stage_in

if TYPE_CHECKING:
    from tvm_ops.kernels.direct.gather import DirectGather
    from tvm_ops.kernels.direct.gradient import DirectGradient


def schedule_pack(gather: DirectGather) -> None:
    schedule = gather.packing.schedule
    loops = loops_of(schedule, gather.packing.results[0])
    if gather.tiling.packed_words > 1:
        transposed(schedule, loops.word, loops.lane)
    else:
        registers(schedule, loops.column, loops.word, loops.lane)


def _turn(schedule: Schedule, gather: DirectGather) -> list[Loop]:
    """Writes a block's sums through a buffer. Returns that buffer's loops, in the order of the sums' axes."""
    tiling, result = gather.tiling, loops_of(schedule, gather.result)
    block = place(schedule, gather.block, result.phase_h)
    *rows, width = result.each("cell")
    if tiling.geometry.target.planar:
        quads, quad = schedule.split(result.filter, [None, 4 if tiling.across != "width" else 1])
        vectors, lanes = schedule.split(width, [None, tiling.turn_lanes])
        schedule.reorder(quads, *rows, vectors, quad, lanes)
    else:
        quads, quad = schedule.split(width, [None, 4])
        vectors, lanes = schedule.split(result.filter, [None, gather.channel_lanes])
        schedule.reorder(quads, vectors, quad, lanes)
    transposed(schedule, quad, lanes)

    filter_tile, column, filter_lane = schedule.split(
        block.filter, [None, tiling.columns, tiling.filter_lanes]
    )
    row_tile, row, width_lane = schedule.split(block.position, [None, tiling.rows, tiling.width_lanes])
    unit, lane = (filter_lane, width_lane) if tiling.across == "width" else (width_lane, filter_lane)
    schedule.reorder(filter_tile, row_tile, block.phase_w, unit, row, column, lane)
    return [filter_tile, row_tile, block.phase_w, row, column, lane]


def schedule_gather(gather: DirectGather) -> None:
    """A task stages its patch once. Each register tile then sums over all taps and channels."""
    tiling, schedule = gather.tiling, gather.launch.schedule
    if tiling.turned:
        filter_tile, row_tile, phase, row, column, lane = _turn(schedule, gather)
    else:
        loops = loops_of(schedule, gather.result)
        filter_tile, row_tile, phase = loops.filter_tile, loops.row_tile, loops.phase_w
        row, column, lane = loops.row, loops.column, loops.lane
    innermost = phase
    if tiling.filters_inner:
        # The source stays in L1 and the weights stream past it, rather than the reverse.
        schedule.reorder(row_tile, phase, filter_tile)
        innermost = filter_tile
    steps = micro_kernel(schedule, gather.sums, innermost)
    if tiling.across == "width":  # so that each filter's cache lines are written whole
        schedule.reorder(column, row)
    registers(schedule, row, column, lane)
    fetch_under(schedule, gather.fetches, innermost)
    for loop in steps[len(steps) - tiling.unrolled :]:
        schedule.unroll(loop)
    if tiling.staged:
        stage_in(schedule, gather.patch.staged, None, tiling.item_bytes)
    if gather.fetches:
        tabulate(schedule, gather.following, None)
    if gather.borders:
        schedule_borders(gather.borders)
    if gather.operands.moments:
        schedule_moments(schedule, gather.operands.moments)
    zero_before(schedule, gather.sums, steps[0])


def schedule_gradient(gradient: DirectGradient) -> None:
    tiling, schedule = gradient.tiling, gradient.collection.summing.schedule
    result = schedule_collection(gradient.collection)
    total, first_step = sum_round(schedule, gradient.total, gradient.sums, result.round)
    fetch_under(schedule, gradient.fetches, total.row_tile)
    if tiling.staged:
        stage_in(schedule, gradient.patch.staged, total.block, tiling.item_bytes)
    if tiling.staged_grad:
        stage_in(schedule, gradient.grad, total.block, tiling.item_bytes)
    tabulate(schedule, gradient.blocks, total.block)
    zero_before(schedule, gradient.sums, first_step)
    zero_before(schedule, gradient.total, total.block)
