"""Schedules the copy of a box into cache."""

import math

from tvm.s_tir import Schedule

from tvm_ops.kernels.stages.staging import Staged
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.schedules.loops import Loop, place, stagger, transposed

_UNROLLED_VECTORS = 10


def _vectorize(schedule: Schedule, loop: Loop, lanes: int) -> None:
    vectors, lane = schedule.split(loop, [None, lanes])
    if int(schedule.get(vectors).extent) <= _UNROLLED_VECTORS:  # which leaves only the last one masked
        schedule.unroll(vectors)
    schedule.vectorize(lane)


def stage_in(schedule: Schedule, staged: Staged, loop: Loop, item_bytes: int) -> None:
    box, name = staged.box, staged.tensor.op.name
    loops = place(schedule, name, loop, len(box.rows) + 2)
    shape = [int(extent) for extent in staged.tensor.shape]
    # Kernels step along the axis after the contiguous ones, so its stride must not be a large power of two.
    stepped = len(box.lead) if box.planar else len(shape) - 2
    if math.prod(shape[stepped + 1 :]) * item_bytes % (4 * LINE_BYTES) == 0:
        stagger(schedule, name, stepped, item_bytes)
    if staged.unturned is None:
        schedule.reorder(*loops[box.slices : -1], *loops[: box.slices], loops[-1])
        for slices in loops[: box.slices]:
            if math.prod(box.rows[: box.slices]) <= 2 * _UNROLLED_VECTORS:
                schedule.unroll(slices)
        _vectorize(schedule, loops[-1], staged.width_lanes if box.planar else staged.channel_lanes)
    elif box.planar:
        channel, *rows, w = loops
        vectors, lanes = schedule.split(w, [None, staged.width_lanes])
        schedule.reorder(*rows, vectors, channel, lanes)
        _vectorize(schedule, place(schedule, staged.unturned.op.name, vectors, 1)[0], staged.channel_lanes)
        transposed(schedule, channel, lanes)
    else:
        *rows, w, channel = loops
        vectors, lanes = schedule.split(channel, [None, staged.channel_lanes])
        schedule.reorder(vectors, *rows, w, lanes)
        _vectorize(schedule, place(schedule, staged.unturned.op.name, rows[-1], 1)[0], staged.width_lanes)
        transposed(schedule, w, lanes)
