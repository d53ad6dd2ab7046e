"""The schedules of resizing. Along W a vector holds channels, or in NCDHW positions or rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import extent_of, in_vectors, loops_of, reduce_in_vectors, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.resize.tiling import Blocks
    from tvm_ops.kernels.stages.axes import Stage
    from tvm_ops.kernels.stages.launch import Launch

_MAX_UNROLLED = 4  # vectors


def schedule_resize(launch: Launch, blocks: Blocks) -> None:
    schedule, (along_w, whole_rows) = launch.schedule, launch.results
    loops = loops_of(schedule, along_w)
    if blocks.planar:
        schedule.reorder(loops.channel, loops.position)
        in_vectors(schedule, loops.position, blocks.lanes)
    else:
        lanes = int(min(blocks.lanes, extent_of(schedule, loops.channel)))
        in_vectors(schedule, loops.channel, lanes, _MAX_UNROLLED)
    in_vectors(schedule, loops_of(schedule, whole_rows).cell, blocks.lanes)


def schedule_resize_gradient(launch: Launch, whole_rows: Stage, along_w: Stage, blocks: Blocks) -> None:
    schedule = launch.schedule
    narrowed, result = loops_of(schedule, along_w), loops_of(schedule, launch.results[0])
    if blocks.planar:
        schedule.reorder(narrowed.reader, narrowed.channel, narrowed.row)
        schedule.vectorize(narrowed.row)
    else:
        lanes = int(min(blocks.lanes, extent_of(schedule, result.channel)))
        schedule.reorder(narrowed.reader, narrowed.row, narrowed.channel)
        schedule.unroll(narrowed.row)
        for channel in (narrowed.channel, result.channel):
            in_vectors(schedule, channel, lanes, _MAX_UNROLLED)
    reduce_in_vectors(schedule, whole_rows, blocks.lanes, "cell")
    zero_before(schedule, along_w, narrowed.reader)
