"""The schedules of resizing. Along W a vector holds channels, or in NCDHW positions or rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import extent_of, in_vectors, loops_of, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.resize.compute import Resizing
    from tvm_ops.kernels.resize.tiling import Blocks

_MAX_UNROLLED = 4  # vectors


def schedule_resize(resizing: Resizing, blocks: Blocks) -> None:
    schedule = resizing.launch.schedule
    loops = loops_of(schedule, resizing.along_w)
    if blocks.planar:
        schedule.reorder(loops.channel, loops.position)
        in_vectors(schedule, loops.position, blocks.lanes)
    else:
        lanes = int(min(blocks.lanes, extent_of(schedule, loops.channel)))
        in_vectors(schedule, loops.channel, lanes, _MAX_UNROLLED)
    in_vectors(schedule, loops_of(schedule, resizing.whole_rows).cell, blocks.lanes)


def schedule_resize_gradient(resizing: Resizing, blocks: Blocks) -> None:
    schedule = resizing.launch.schedule
    rows, narrowed = loops_of(schedule, resizing.whole_rows), loops_of(schedule, resizing.along_w)
    result = loops_of(schedule, resizing.launch.results[0])
    schedule.reorder(rows.reader_d, rows.reader_h, rows.cell)
    in_vectors(schedule, rows.cell, blocks.lanes)
    if blocks.planar:
        schedule.reorder(narrowed.reader, narrowed.channel, narrowed.row)
        schedule.vectorize(narrowed.row)
    else:
        lanes = int(min(blocks.lanes, extent_of(schedule, result.channel)))
        schedule.reorder(narrowed.reader, narrowed.row, narrowed.channel)
        schedule.unroll(narrowed.row)
        for channel in (narrowed.channel, result.channel):
            in_vectors(schedule, channel, lanes, _MAX_UNROLLED)
    zero_before(schedule, resizing.whole_rows, rows.reader_d)
    zero_before(schedule, resizing.along_w, narrowed.reader)
