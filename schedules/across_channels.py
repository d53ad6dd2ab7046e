"""The schedule of softmax, layer normalisation and argmax. Each stage is one pass over a tile in cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import (
    TRANSPOSED_ROWS,
    extent_of,
    in_vectors,
    loops_of,
    registers,
    transposed,
    zero_before,
)

if TYPE_CHECKING:
    from tvm.s_tir import Schedule

    from tvm_ops.kernels.across_channels.tile import Tile, Turned
    from tvm_ops.kernels.stages.axes import Stage
    from tvm_ops.kernels.stages.launch import Launch

_UNROLLED_VECTORS = 4
_INTERLEAVED_ROWS = 4  # whose sums hide each other's latency


def schedule_tile(launch: Launch, tile: Tile) -> None:
    schedule = launch.schedule
    for stage in tile.straight:
        loops = loops_of(schedule, stage)
        vectors, lane = schedule.split(loops.position, [None, tile.lanes])
        if stage.over:
            schedule.reorder(vectors, loops.channel, lane)
        schedule.vectorize(lane)
        if stage.over:
            zero_before(schedule, stage, loops.channel)
    for stage in tile.interleaving:
        # Unrolled, each vector's shuffle is a constant.
        in_vectors(schedule, loops_of(schedule, stage).cell, tile.lanes, tile.channels)
    for turned in tile.turned:
        _schedule_turned(schedule, turned, tile.lanes)


def _schedule_turned(schedule: Schedule, turned: Turned, register: int) -> None:
    """The outermost loop follows the positions in a copy, which keeps its memory traffic in order."""
    loops = loops_of(schedule, turned.stage)
    quads, rows = schedule.split(loops[turned.rows], [None, TRANSPOSED_ROWS])
    lanes = int(min(register, extent_of(schedule, loops[turned.lanes])))
    vectors, lane = schedule.split(loops[turned.lanes], [None, lanes])
    outer = (loops.run, quads) if turned.stage.over else (quads, loops.run)
    schedule.reorder(vectors, *outer, rows, lane)
    transposed(schedule, rows, lane)
    if turned.stage.over:
        zero_before(schedule, turned.stage, quads)


def schedule_rows(
    launch: Launch,
    partial_sums: Sequence[Stage],
    totals: Sequence[Stage],
    by_row: Sequence[Stage],
    lanes: int,
) -> None:
    schedule = launch.schedule
    in_vectors(schedule, loops_of(schedule, *launch.results).channel, lanes, _UNROLLED_VECTORS)
    for stage in by_row:
        in_vectors(schedule, loops_of(schedule, stage).row, lanes)
    for stage in partial_sums:
        loops = loops_of(schedule, stage)
        groups, row = schedule.split(loops.row, [None, _INTERLEAVED_ROWS])
        schedule.reorder(groups, loops.vector, row, loops.lane)
        registers(schedule, row, loops.lane)
        if extent_of(schedule, loops.vector) <= _UNROLLED_VECTORS:
            schedule.unroll(loops.vector)
        zero_before(schedule, stage, loops.vector)
    for stage in totals:
        loops = loops_of(schedule, stage)
        vectors, row = schedule.split(loops.row, [None, lanes])
        quads, lane = schedule.split(loops.lane, [None, TRANSPOSED_ROWS])
        schedule.reorder(vectors, quads, lane, row)
        transposed(schedule, lane, row)
        zero_before(schedule, stage, quads)


def schedule_merging(launch: Launch, sums: Sequence[Stage]) -> None:
    for stage in sums:
        loops = loops_of(launch.schedule, stage)
        launch.schedule.reorder(loops.item, loops.tile, loops.member)
        launch.schedule.vectorize(loops.member)
        zero_before(launch.schedule, stage, loops.item)
