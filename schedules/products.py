"""The schedules of batched products and of attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import (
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
    from tvm.s_tir import Schedule

    from tvm_ops.kernels.products.attention import Computes
    from tvm_ops.kernels.products.matrices import Copy
    from tvm_ops.kernels.products.tiling import Tile
    from tvm_ops.kernels.stages.axes import Stage
    from tvm_ops.kernels.stages.launch import Launch

_MOST_UNROLLED = 4  # vectors of a row that is copied


def _copy(schedule: Schedule, copy: Copy, under: Loop | None) -> None:
    (straight, lanes), *others = copy.stages
    for turned, register in others:
        *outer, rows, cells = place(schedule, turned, under).values()
        under = outer[-1]
        _transpose(schedule, rows, cells, register)
    in_vectors(schedule, [*place(schedule, straight, under).values()][-1], lanes, _MOST_UNROLLED)


def _transpose(schedule: Schedule, rows: Loop, cells: Loop, lanes: int) -> None:
    vectors, lane = schedule.split(cells, [None, lanes])
    schedule.reorder(vectors, rows, lane)
    transposed(schedule, rows, lane)


def schedule_product(launch: Launch, sums: Stage, left: Copy, right: Copy) -> None:
    """A panel of the right factor stays in L1 while the left one's tiles pass by."""
    schedule = launch.schedule
    loops = loops_of(schedule, *launch.results)
    (term,) = micro_kernel(schedule, sums, loops.row_tile)
    _copy(schedule, right, loops.column_tile)
    _copy(schedule, left, loops.block)
    registers(schedule, loops.row, loops.column, loops.lane)
    zero_before(schedule, sums, term)


def schedule_shared_bias(launch: Launch, block: Copy, tile: Tile) -> None:
    loops = loops_of(launch.schedule, *launch.results)
    _copy(launch.schedule, block, loops.block)
    in_vectors(launch.schedule, loops.query, tile.lanes, tile.columns)


def schedule_attention(computes: Computes) -> None:
    schedule, tile = computes.launch.schedule, computes.tiling.tile
    *starts, update, result = (loops_of(schedule, stage) for stage in computes.launch.results)

    def in_registers(stage: Stage, under: Loop) -> Loop:
        """Returns its outermost loop, which for a reduction is left as a loop."""
        loops = place(schedule, stage, under)
        own = [axis for axis in stage.axes if axis not in ("block", "tile", "group")]
        order = [loops[axis] for axis in (*stage.over, *own)]
        schedule.reorder(*order)
        registers(schedule, *order[bool(stage.over) :])
        return order[0]

    (key,) = micro_kernel(schedule, computes.sums, update.channel_tile)
    in_registers(computes.moments, update.tile)
    in_registers(computes.decay, update.tile)
    group = in_registers(computes.totals, update.tile)
    in_registers(computes.weights, group)
    place(schedule, computes.prefetch, group)
    in_registers(computes.padding, update.tile)
    in_registers(computes.largest, update.tile)
    key_tile = in_registers(computes.block_largest, update.tile)
    (channel,) = micro_kernel(schedule, computes.products, key_tile)
    for copy in computes.scores.copies:
        _copy(schedule, copy, update.tile)
    _copy(schedule, computes.v, update.block)
    _copy(schedule, computes.k, update.block)
    _copy(schedule, computes.q, None)
    registers(schedule, update.row, update.column, update.lane)
    for loops in (*starts, place(schedule, computes.shares, result.tile)):
        in_vectors(schedule, loops.query, tile.lanes, tile.columns)
    _transpose(schedule, result.query, result.channel, computes.tiling.result_lanes)
    zero_before(schedule, computes.products, channel)
    zero_before(schedule, computes.block_largest, key_tile)
    zero_before(schedule, computes.totals, group)
    zero_before(schedule, computes.sums, key)
