"""Schedules of Winograd's algorithm. A block's transforms and products stay in one core's cache."""

from collections.abc import Sequence

from tvm.s_tir import Schedule

from tvm_ops.kernels.winograd.domain import Transformed
from tvm_ops.kernels.winograd.gather import WinogradCompute
from tvm_ops.kernels.winograd.gradient import WinogradGradientCompute
from tvm_ops.kernels.winograd.separable import Separable
from tvm_ops.schedules.gradient import finish_sums, start_gradient, sum_blocks
from tvm_ops.schedules.loops import (
    Loop,
    fetch_under,
    parallel,
    place,
    registers,
    stagger,
    start,
    sum_in_registers,
    transposed,
)
from tvm_ops.schedules.staging import stage_in


def _passes(schedule: Schedule, passes: Separable, tile: Loop, cells: Sequence[Loop], channel: Loop) -> None:
    """Schedules one tile's passes, given the loops of the stage that does the last.

    A pass keeps one line of the tile in registers. The first two go slice by slice, to stay in L1.
    """
    under, names = tile, [stage.op.name for stage in passes.stages]
    for axis in reversed(passes.axes):
        if axis != passes.axes[-1]:
            *cells, channel = place(schedule, names.pop(), under, 4)
        others = sorted(set(range(3)) - {axis}, key=lambda other: other != passes.axes[-1])
        vector, lanes = schedule.split(channel, [None, passes.lanes])
        schedule.reorder(*(cells[other] for other in others), vector, cells[axis], lanes)
        registers(schedule, cells[axis], lanes)
        under = tile if axis == passes.axes[-1] else cells[others[0]]
    if passes.loaded is not None:
        registers(schedule, *place(schedule, passes.loaded.op.name, vector, 4))


def _transform_in(schedule: Schedule, transformed: Transformed, loop: Loop, item_bytes: int) -> None:
    name = transformed.tensor.op.name
    loops = place(schedule, name, loop, 7)
    points, channel = loops[:3], loops[6]
    run, tile, line = (*loops[4:6], loops[3]) if transformed.by_line else loops[3:6]
    # The last pass writes to every point at once.
    stagger(schedule, name, len(transformed.tensor.shape) - 5, item_bytes)
    outer = (run, line, tile) if transformed.patch else (run, tile, line)
    schedule.reorder(*outer, *points, channel)
    _passes(schedule, transformed.passes, outer[-1], points, channel)
    if transformed.patch:
        stage_in(schedule, transformed.patch, line, item_bytes)


def schedule_pack(compute: WinogradCompute) -> Schedule:
    schedule = start([compute.operands.weight, compute.operands.packed], [compute.pack])
    loops = schedule.get_loops("pack")
    parallel(schedule, loops[:3])
    _passes(schedule, compute.weights, loops[2], loops[3:6], loops[6])
    return schedule


def _transform_out(schedule: Schedule, compute: WinogradCompute, loops: Sequence[Loop]) -> None:
    if not compute.tiling.geometry.target.planar:
        line, tile, *cells, channel = loops[5:]
        schedule.reorder(tile, line)
        _passes(schedule, compute.output, line, cells, channel)
        return
    line, _, h, w, channel = loops[5:]
    quads, quad = schedule.split(channel, [None, 4])
    vectors, lanes = schedule.split(w, [None, compute.turn_lanes])
    schedule.reorder(quads, vectors, quad, lanes)
    transposed(schedule, quad, lanes)
    schedule.vectorize(schedule.split(place(schedule, "row", h, 1)[0], [None, compute.output.lanes])[1])
    d, h, group, w, phase, channel = place(schedule, "run", line, 6)
    schedule.reorder(group, phase, d, h, w)
    _passes(schedule, compute.output, phase, (d, h, w), channel)


def schedule_run(compute: WinogradCompute) -> Schedule:
    tiling = compute.tiling
    schedule = start(
        [*compute.operands.tensors, *([] if compute.status is None else [compute.status])], [compute.result]
    )
    loops = schedule.get_loops("result")
    parallel(schedule, loops[:3])
    _transform_out(schedule, compute, loops)

    point, tiles, filters = place(schedule, "points", loops[3], 3)
    stagger(schedule, "points", 6, tiling.item_bytes)
    row_tile, row = schedule.split(tiles, [None, tiling.rows])
    filter_tile, column, lane = schedule.split(filters, [None, tiling.columns, tiling.lanes])
    # A point's panel of weights is read once from afar, then from L1 by the other rows.
    schedule.reorder(filter_tile, row_tile, row, column, lane)
    sum_row, sum_filters, *sums = place(schedule, "sums", row_tile, 6)
    sum_in_registers(schedule, sums, [sum_row, *schedule.split(sum_filters, [None, tiling.lanes])])
    registers(schedule, row, column, lane)
    fetch_under(schedule, compute.weight_fetches, sums[-1])
    fetch_under(schedule, compute.fetches, point)
    _transform_in(schedule, compute.source, loops[2], tiling.item_bytes)
    schedule.decompose_reduction("sums", sums[0])
    return schedule


def schedule_gradient(compute: WinogradGradientCompute) -> Schedule:
    item_bytes = compute.tiling.item_bytes
    schedule, round_loop, channel_loop = start_gradient(compute)
    *taps, lanes = place(schedule, "taps", channel_loop, 4)
    _passes(schedule, compute.weights, channel_loop, taps, lanes)
    (block, _, _, point, *_), sums = sum_blocks(schedule, round_loop, 8, 1)
    fetch_under(schedule, compute.fetches, point)
    stagger(schedule, "total", 7, item_bytes)
    _transform_in(schedule, compute.source, block, item_bytes)
    _transform_in(schedule, compute.grad, block, item_bytes)
    finish_sums(schedule, block, sums)
    return schedule
