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

    from tvm_ops.kernels.resample.compute import Labelling, Passes
    from tvm_ops.kernels.stages.axes import At, Stage
    from tvm_ops.kernels.stages.launch import Launch

_TAKEN_TOGETHER = 4  # cells, each a load of its own


def schedule_take(launch: Launch) -> None:
    in_vectors(launch.schedule, loops_of(launch.schedule, launch.results[0]).w, _TAKEN_TOGETHER)


def schedule_min_max(launch: Launch, by_lane: Sequence[Stage]) -> None:
    for stage in by_lane:
        loops = loops_of(launch.schedule, stage)
        launch.schedule.reorder(loops.step, loops.vector, loops.lane)
        registers(launch.schedule, loops.vector, loops.lane)
        zero_before(launch.schedule, stage, loops.step)


def schedule_resample(passes: Passes) -> None:
    schedule = passes.in_plane.schedule
    columns, result = loops_of(schedule, passes.transposed), loops_of(schedule, passes.result)
    _transpose(schedule, columns)
    transposed(schedule, result.row, result.lane)
    launches = (passes.across_planes, passes.in_plane, passes.in_plane)
    tiles = []
    for launch, (sums, keep) in zip(launches, passes.sums, strict=True):
        kept = loops_of(launch.schedule, keep)
        loops = place(launch.schedule, sums, kept.run)
        launch.schedule.reorder(loops.tap, loops.vector, loops.lane)
        for each in (loops, kept):
            registers(launch.schedule, each.vector, each.lane)
        tiles.append((launch.schedule, sums, loops.tap))
    for tile in tiles:
        zero_before(*tile)


def schedule_labels(labelling: Labelling) -> None:
    schedule = labelling.launch.schedule
    choose, result = loops_of(schedule, labelling.choose), loops_of(schedule, labelling.result)
    columns = place(schedule, labelling.columns, choose.channel)
    rows = place(schedule, labelling.rows, choose.channel)
    in_vectors(schedule, rows.w, int(extent_of(schedule, rows.row)))
    _transpose(schedule, columns)
    schedule.vectorize(loops_of(schedule, labelling.start).row)
    schedule.vectorize(choose.row)
    transposed(schedule, result.row, result.lane)


def _transpose(schedule: Schedule, loops: At) -> None:
    transposed(schedule, schedule.split(loops.w, [None, TRANSPOSED_ROWS])[1], loops.row)
