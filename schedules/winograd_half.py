"""Schedules of Winograd's algorithm on 16-bit integers. A point's integers never leave L1."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.problem.sizes import surely
from tvm_ops.schedules.loops import (
    fetch_under,
    in_vectors,
    loops_of,
    micro_kernel,
    place,
    reduce_in_vectors,
    registers,
    zero_before,
)
from tvm_ops.schedules.winograd import (
    schedule_around_sums,
    schedule_products,
    schedule_separable,
    schedule_taps,
)
from tvm_ops.schedules.winograd_guard import schedule_limits

if TYPE_CHECKING:
    from tvm_ops.kernels.winograd_half.errors import TileErrors
    from tvm_ops.kernels.winograd_half.gather import HalfGather
    from tvm_ops.kernels.winograd_half.weights import HalfWeights

# Elements that a small buffer is padded to. On the stack it would have only 16 bytes of alignment.
_OFF_STACK = 528
_SMALL_POINT = 512  # values of a block's source, so that L1 keeps a row of such points beside the weights


def _schedule_quantizing(schedule: Schedule, weights: HalfWeights) -> None:
    lanes, pack = weights.tiling.lanes, loops_of(schedule, weights.quantizing.results[0])
    in_vectors(schedule, pack.channel, lanes, weights.tiling.columns)
    # A row of points has enough sums to hide their latency, and still fits L1.
    in_vectors(schedule, place(schedule, weights.inverse, pack.point_h).channel, lanes)
    for stage in (weights.largest, weights.squares):
        place(schedule, stage, pack.point_h)
    plane = place(schedule, weights.plane, pack.point_d)
    schedule_separable(schedule, weights.separable, plane.word, plane.each("cell"), plane.channel)
    normalized = loops_of(schedule, weights.normalized)
    schedule_taps(schedule, weights.span_taps, normalized.word)
    for loops in (normalized, loops_of(schedule, weights.roots)):
        in_vectors(schedule, loops.channel, lanes, weights.tiling.columns)
    for stage in (weights.largest, weights.squares):
        loops = loops_of(schedule, stage)
        vector, lane = schedule.split(loops.channel, [None, lanes])
        schedule.reorder(*loops.each("fold"), vector, loops.word, loops.point_w, lane)
        registers(schedule, loops.point_w, lane)
        zero_before(schedule, stage, loops.word)


def schedule_half_pack(weights: HalfWeights) -> None:
    lanes, schedule = weights.tiling.lanes, weights.summing.schedule
    schedule_taps(schedule, weights.taps)
    in_vectors(schedule, loops_of(schedule, weights.summing.results[0]).channel, lanes)
    reduce_in_vectors(schedule, weights.of_word, lanes, "channel")
    schedule_limits(schedule, weights.limits)
    reduce_in_vectors(weights.equalizing.schedule, weights.by_phase, lanes, "phase_d")
    _schedule_quantizing(weights.quantizing.schedule, weights)
    reduce_in_vectors(weights.measuring.schedule, weights.coarsest, lanes, "filter")


def _place_errors(schedule: Schedule, errors: TileErrors) -> None:
    by_row = loops_of(schedule, errors.by_row)
    schedule.unroll(by_row.measure)
    in_vectors(schedule, by_row.channel, errors.lanes)
    for stage in (errors.total, errors.worst):
        place(schedule, stage, by_row.row_tile)
    schedule.unroll(place(schedule, errors.room, by_row.row_tile).axis)
    loops = place(schedule, errors.variances, by_row.row_tile)
    schedule_separable(schedule, errors.separable, loops.measure, loops.each("cell"), loops.channel)


def schedule_half_gather(gather: HalfGather) -> None:
    tiling, schedule, errors = gather.tiling, gather.launch.schedule, gather.tile_errors
    products = schedule_products(gather)
    total = place(schedule, gather.total, products.row_tile)
    schedule.reorder(*total.each("fold"), total.span, total.row, total.column, total.lane)
    registers(schedule, total.row, total.column, total.lane)
    steps = micro_kernel(schedule, gather.sums, total.span)
    pairs = place(schedule, gather.pairs, products.point_w)
    registers(schedule, pairs.row, pairs.vector, pairs.lane)
    # Many scales are found together, so that their long chains of latencies overlap.
    is_small = surely(tiling.block_tiles * tiling.channels * math.prod(tiling.folds), _SMALL_POINT)
    for stage in (gather.inverses, gather.scales):
        loops = place(schedule, stage, products.point_h if is_small else products.point_w)
        registers(schedule, loops.vector, loops.lane)

    fetch_under(schedule, [gather.scale_fetch], total.span)
    assert gather.guard
    place(schedule, errors.sizes, loops_of(schedule, gather.guard.verdict).tile)
    _place_errors(schedule, errors)
    for stage in filter(None, (gather.layer_error.cleared, gather.layer_error.biases)):
        in_vectors(schedule, loops_of(schedule, stage).filter, tiling.lanes)
    schedule_around_sums(gather, products, steps)
    zero_before(schedule, gather.total, total.fold_d)
    if gather.sums.over["word"] % 2 == 0:  # without VNNI, the loop's own instructions cost a tenth
        schedule.unroll(schedule.split(steps[-1], [None, 2])[1])
    for stage in (gather.scales, gather.inverses, gather.pairs):
        schedule.storage_align(stage.name, 0, 0, _OFF_STACK, 0)
    for stage in (errors.total, errors.worst):
        reduce_in_vectors(schedule, stage, errors.lanes, "channel")
