"""The schedules of resampling by tables. Along D and H a vector holds cells of a row, and along W rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import (
    TRANSPOSED_ROWS,
    extent_of,
    in_vectors,
    loops_of,
    place,
    registers,
    transposed,
    zero_before,
)

if TYPE_CHECKING:
    from tvm.s_tir import Schedule

    from tvm_ops.kernels.stages.axes import At, Stage
    from tvm_ops.kernels.stages.launch import Launch


def schedule_min_max(launch: Launch, by_lane: Sequence[Stage]) -> None:
    for stage in by_lane:
        loops = loops_of(launch.schedule, stage)
        launch.schedule.reorder(loops.step, loops.vector, loops.lane)
        registers(launch.schedule, loops.vector, loops.lane)
        zero_before(launch.schedule, stage, loops.step)


def schedule_resample(across_planes: Launch, in_plane: Launch, sums: Sequence[Stage]) -> None:
    """`sums` are the register tiles along D, H and W."""
    keep_rows, columns, keep_columns, result = (loops_of(in_plane.schedule, it) for it in in_plane.results)
    _transpose(in_plane.schedule, columns)
    transposed(in_plane.schedule, result.row, result.lane)
    keep_planes = loops_of(across_planes.schedule, *across_planes.results)
    schedules, tiles = (across_planes.schedule, in_plane.schedule, in_plane.schedule), []
    for schedule, tile, kept in zip(schedules, sums, (keep_planes, keep_rows, keep_columns), strict=True):
        loops = place(schedule, tile, kept.run)
        schedule.reorder(loops.tap, loops.vector, loops.lane)
        for each in (loops, kept):
            registers(schedule, each.vector, each.lane)
        tiles.append((schedule, tile, loops.tap))
    for placed in tiles:
        zero_before(*placed)


def schedule_labels(launch: Launch, rows: Stage, columns: Stage) -> None:
    schedule = launch.schedule
    start, choose, result = (loops_of(schedule, stage) for stage in launch.results)
    column, row = place(schedule, columns, choose.channel), place(schedule, rows, choose.channel)
    in_vectors(schedule, row.w, int(extent_of(schedule, row.row)))
    _transpose(schedule, column)
    schedule.vectorize(start.row)
    schedule.vectorize(choose.row)
    transposed(schedule, result.row, result.lane)


def _transpose(schedule: Schedule, loops: At) -> None:
    transposed(schedule, schedule.split(loops.w, [None, TRANSPOSED_ROWS])[1], loops.row)
