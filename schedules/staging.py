"""Schedules the copy of a region into cache."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import is_open
from tvm_ops.schedules.loops import Loop, in_vectors, place, stagger, transposed

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.staging import Staged

_UNROLLED_VECTORS = 10


def stage_in(schedule: Schedule, staged: Staged, under: Loop | None, item_bytes: int) -> None:
    region, loops = staged.region, place(schedule, staged.copy, under)
    *rows, width = loops.each("cell")
    # Kernels step along the axis before the contiguous ones, so its stride must not be a large power of two.
    stepped, axes = "channel" if region.planar else "cell_w", staged.copy.axes
    stride = math.prod(list(axes.values())[list(axes).index(stepped) + 1 :])
    if not is_open(stride) and stride * item_bytes % (4 * LINE_BYTES) == 0:
        stagger(schedule, staged.copy, stepped, item_bytes)
    slices = [loops[axis] for axis in region.slices]
    if staged.unturned is None and region.planar:
        in_vectors(schedule, width, staged.width_lanes, _UNROLLED_VECTORS)
    elif staged.in_rows:
        cells = schedule.split(width, [None, region.lanes])[1]
        in_vectors(schedule, schedule.fuse(cells, loops.channel), region.lanes, _UNROLLED_VECTORS)
    elif staged.unturned is None:
        schedule.reorder(*rows, width, *slices, loops.channel)
        for loop in slices if math.prod(region.slices.values()) <= 2 * _UNROLLED_VECTORS else ():
            schedule.unroll(loop)
        in_vectors(schedule, loops.channel, staged.channel_lanes, _UNROLLED_VECTORS)
    elif region.planar:
        vectors, lanes = schedule.split(width, [None, staged.width_lanes])
        schedule.reorder(*rows, vectors, loops.channel, lanes)
        plain = place(schedule, staged.unturned, vectors)
        in_vectors(schedule, plain.channel, staged.channel_lanes, _UNROLLED_VECTORS)
        transposed(schedule, loops.channel, lanes)
    else:
        vectors, lanes = schedule.split(loops.channel, [None, staged.channel_lanes])
        schedule.reorder(vectors, *slices, *rows, width, lanes)
        plain = place(schedule, staged.unturned, rows[-1])
        in_vectors(schedule, plain.cell_w, staged.width_lanes, _UNROLLED_VECTORS)
        if staged.interleaved:  # so that each channel's phase is a constant
            schedule.unroll(plain.channel)
        transposed(schedule, width, lanes)
