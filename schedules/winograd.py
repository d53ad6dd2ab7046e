"""Schedules of Winograd's algorithm. A block's transforms and products stay in one core's cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.conv import schedule_collection, schedule_moments, sum_round
from tvm_ops.schedules.loops import (
    Loop,
    fetch_under,
    in_vectors,
    loops_of,
    micro_kernel,
    place,
    registers,
    stagger,
    tabulate,
    transposed,
    zero_before,
)
from tvm_ops.schedules.staging import stage_in
from tvm_ops.schedules.winograd_guard import schedule_guard, schedule_limits, schedule_term_by_term

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.axes import At
    from tvm_ops.kernels.winograd.domain import Transformed
    from tvm_ops.kernels.winograd.gather import WinogradGather
    from tvm_ops.kernels.winograd.gradient import WinogradGradient
    from tvm_ops.kernels.winograd.separable import Separable
    from tvm_ops.kernels.winograd.weights import PackedWeights, Taps


def schedule_separable(
    schedule: Schedule, separable: Separable, tile: Loop | None, cells: Sequence[Loop], channel: Loop
) -> Loop | None:
    """Schedules one tile's transform, given the loops of the stage that does its last axis.

    Each axis keeps one line of the tile in registers. The first two go slice by slice, to stay in L1.
    Returns any loop over the parts of what it loads, before which that must be zeroed.
    """
    under, stages, last = tile, list(separable.stages), separable.axes[-1]
    for axis in reversed(separable.axes):
        if axis != last:
            loops = place(schedule, stages.pop(), under)
            cells, channel = loops.each("cell"), loops.channel
        others = sorted(set(range(3)) - {axis}, key=lambda other: other != last)
        vector, lanes = schedule.split(channel, [None, separable.lanes])
        schedule.reorder(*(cells[other] for other in others), vector, cells[axis], lanes)
        registers(schedule, cells[axis], lanes)
        if axis == last and separable.held is not None:
            loops = place(schedule, separable.held, vector)
            registers(schedule, *loops.each("cell"), loops.channel)
        under = tile if axis == last else cells[others[0]]
    if separable.loaded is None:
        return None
    loops = place(schedule, separable.loaded, vector)
    nest = [*(loops[axis] for axis in separable.loaded.over), *loops.each("cell"), loops.channel]
    schedule.reorder(*nest)
    registers(schedule, *nest)
    return loops.get("part")


def _transform_in(
    schedule: Schedule, transformed: Transformed, under: Loop | None, item_bytes: int
) -> Loop | None:
    loops = place(schedule, transformed.points, under)
    stagger(schedule, transformed.points, "cell_w", item_bytes)  # the last axis writes to every point at once
    tiles = (loops.run, loops.line, loops.tile) if transformed.patch else (loops.run, loops.tile, loops.line)
    schedule.reorder(*tiles, *loops.each("cell"), loops.channel)
    parts = schedule_separable(schedule, transformed.separable, tiles[-1], loops.each("cell"), loops.channel)
    for table in transformed.tables:
        cells = place(schedule, table, loops.tile)
        for axis in list(table.axes)[list(table.axes).index("cell_w") :]:
            schedule.unroll(cells[axis])
    if transformed.patch:
        stage_in(schedule, transformed.patch, loops.line, item_bytes)
    return parts


def _zero_rows(schedule: Schedule, transformed: Transformed, parts: Loop | None) -> None:
    """A row in the padding skips every part. This comes last, as `zero_before` does."""
    if parts is not None and transformed.separable.loaded:
        zero_before(schedule, transformed.separable.loaded, parts)


def _transform_out(schedule: Schedule, gather: WinogradGather) -> Loop:
    """Returns the loop over passes."""
    result = loops_of(schedule, gather.result)
    if not gather.by_cell:
        schedule.reorder(result.tile, result.line)
        schedule_separable(schedule, gather.output, result.line, result.each("cell"), result.channel)
        return result.filter_pass
    quads, quad = schedule.split(result.channel, [None, 4])
    vectors, lanes = schedule.split(result.cell_w, [None, gather.turn_lanes])
    schedule.reorder(quads, vectors, quad, lanes)
    transposed(schedule, quad, lanes)
    in_vectors(schedule, place(schedule, gather.by_cell, result.cell_h).channel, gather.output.lanes)
    run = place(schedule, gather.by_tile, result.line)
    schedule.reorder(run.tile_group, run.phase, *run.each("cell"))
    schedule_separable(schedule, gather.output, run.phase, run.each("cell"), run.channel)
    return result.filter_pass


def schedule_taps(schedule: Schedule, taps: Taps, under: Loop | None = None) -> None:
    in_vectors(schedule, place(schedule, taps.stage, under).channel, taps.lanes)
    if taps.quads:
        loops = place(schedule, taps.quads, under)
        vector, lane = schedule.split(loops.channel, [None, taps.lanes])
        schedule.reorder(vector, loops.quad, loops.member, lane)
        transposed(schedule, loops.member, lane)


def schedule_pack(weights: PackedWeights) -> None:
    loops = loops_of(weights.launch.schedule, weights.launch.results[0])
    schedule_separable(weights.launch.schedule, weights.separable, None, loops.each("cell"), loops.channel)
    schedule_taps(weights.launch.schedule, weights.taps)
    if weights.limits:
        schedule_limits(weights.launch.schedule, weights.limits)


def schedule_products(gather: WinogradGather) -> At:
    """Returns their loops, with the one over `row_tile` that a register tile goes under."""
    tiling, schedule = gather.tiling, gather.launch.schedule
    products = place(schedule, gather.products, _transform_out(schedule, gather))
    stagger(schedule, gather.products, "point_w", tiling.item_bytes)
    row_tile, row = schedule.split(products.slot, [None, tiling.rows])
    filter_tile, column, lane = schedule.split(products.filter, [None, tiling.columns, tiling.lanes])
    # A point's panel of weights is read once from afar, then from L1 by the other rows.
    schedule.reorder(filter_tile, row_tile, row, column, lane)
    registers(schedule, row, column, lane)
    return products.moved(row_tile=row_tile)


def schedule_around_sums(gather: WinogradGather, products: At, steps: Sequence[Loop]) -> None:
    """All that is left once the sums are placed, given the loops over their `steps`."""
    schedule = gather.launch.schedule
    fetch_under(schedule, [gather.weight_fetch], steps[-1])
    fetch_under(schedule, gather.fetches, products.point_w)
    parts = _transform_in(schedule, gather.source, None, gather.tiling.item_bytes)
    tabulate(schedule, gather.runs.coordinates, None)
    if gather.operands.moments:
        schedule_moments(schedule, gather.operands.moments)
    if gather.guard and gather.term_by_term:
        schedule_guard(schedule, gather.guard)
        schedule_term_by_term(gather.term_by_term)
    zero_before(schedule, gather.sums, steps[0])
    _zero_rows(schedule, gather.source, parts)


def schedule_gather(gather: WinogradGather) -> None:
    products = schedule_products(gather)
    steps = micro_kernel(gather.launch.schedule, gather.sums, products.row_tile)
    schedule_around_sums(gather, products, steps)


def schedule_gradient(gradient: WinogradGradient) -> None:
    item_bytes, schedule = gradient.tiling.item_bytes, gradient.collection.summing.schedule
    result = schedule_collection(gradient.collection)
    taps = place(schedule, gradient.taps, result.source_channel)
    schedule_separable(schedule, gradient.weights, result.source_channel, taps.each("cell"), taps.channel)
    total, first_step = sum_round(schedule, gradient.total, gradient.sums, result.round)
    fetch_under(schedule, gradient.fetches, total.point_w)
    stagger(schedule, gradient.total, "point_w", item_bytes)
    operands = (gradient.source, gradient.grad)
    parts = [_transform_in(schedule, operand, total.block, item_bytes) for operand in operands]
    tabulate(schedule, gradient.runs.coordinates, total.block)
    zero_before(schedule, gradient.sums, first_step)
    for operand, loop in zip(operands, parts, strict=True):
        _zero_rows(schedule, operand, loop)
    # The totals outgrow L2, so the first block zeroes them as it goes, with no pass of their own.
