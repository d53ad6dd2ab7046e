"""Fetches the next block's data while this one is being summed.

A task alternates between moving data and arithmetic. Without this, memory idles during the one and the
multipliers during the other.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Axes, Stage, each, flatten, stage, unflatten
from tvm_ops.kernels.stages.markers import (
    AFTER,
    CLAIMING,
    FETCHING,
    PREFETCH,
    Expr,
    all_of,
    dtype_of,
    index,
    lowered,
    only_if,
)
from tvm_ops.kernels.stages.views import Box, View
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.sizes import Extent, ceil_div, is_open

_PIECE_LINES = 12  # about as many misses as a core keeps in flight


def prefetch(cell: Expr) -> Expr:
    """The body of a stage that fetches a cell's line."""
    return tirx.call_pure_extern("int32", PREFETCH, cell)


def prefetches(
    view: View,
    outer: Axes,
    slots: Axes,
    boxes: Extent,
    box: Sequence[int],
    start: Callable[[At], Sequence[Expr]],
    wanted: Expr = True,
) -> list[Stage]:
    """Shares `boxes` (n, c, d, h, w) boxes among slots, with a stage for each of the view's arrays.

    `start` gives the coordinates of the axes `box` and `cell_n` to `cell_w`, at the box's first channel.
    """
    share = _of_open_array if is_open(view.strided.block) else _of_array
    return [share(*array, outer, slots, boxes, wanted) for array in view.behind(Box(box, start))]


def _of_array(view: View, box: Box, outer: Axes, slots: Axes, boxes: int, wanted: Expr) -> Stage:
    volume, line = view.strided, LINE_BYTES // ITEM_BYTES[view.dtype]
    items, channels, depth, height, width = box.extents
    channels = min(channels, volume.shape[1])
    if 2 * channels > volume.block:  # whole rows of each run of channels
        runs, run_step, length = ceil_div(channels, volume.block), volume.strides[1], width * volume.block
    else:
        runs, run_step, length = width, volume.strides[4], channels
    lines = ceil_div(length, line)
    run_pieces = ceil_div(lines, _PIECE_LINES)
    piece_lines = ceil_div(lines, run_pieces)
    grid = (boxes, items, depth, height, runs, run_pieces)
    slots = slots | {"piece": ceil_div(math.prod(grid), math.prod(slots.values()))}

    def fetch(at: At) -> Expr:
        number = flatten([at[axis] for axis in slots], list(slots.values()))
        which, n, d, h, run, piece = unflatten(number, grid)
        row = volume.offset(box.start(at.moved(box=which, **each("cell", (n, d, h, 0)))), lowered)
        offset = row + run * lowered(run_step) + (piece * piece_lines + at.piece_line) * line
        return only_if(all_of(wanted, number < math.prod(grid)), prefetch(view.holder(offset)))

    return stage(
        f"{view.memory.name}_ahead", outer | slots | {"piece_line": piece_lines}, fetch, whole_from="piece"
    )


def _of_open_array(view: View, box: Box, outer: Axes, slots: Axes, boxes: Extent, wanted: Expr) -> Stage:
    """With open channels, which lie last and are fetched in full. A slot has the same rows of several boxes,
    so that no division is by an open count."""
    volume, line = view.strided, LINE_BYTES // ITEM_BYTES[view.dtype]
    rows, width, count = (box.extents[0], *box.extents[2:4]), box.extents[4], math.prod(slots.values())
    sharers, slot_rows = max(1, count // math.prod(rows)), ceil_div(math.prod(rows), count)
    slot_boxes = ceil_div(boxes, sharers)

    def fetch(at: At) -> Expr:
        slot = flatten([at[axis] for axis in slots], list(slots.values()))
        row, which = (
            slot // sharers * slot_rows + at.piece,
            slot % sharers * lowered(slot_boxes) + at.piece_box,
        )
        start = box.start(at.moved(box=which, **each("cell", (*unflatten(row, rows), 0))))
        offset = (
            volume.offset((start[0], 0, *start[2:]), lowered) + (at.piece_step * width + at.piece_line) * line
        )
        return only_if(
            all_of(wanted, row < math.prod(rows), which < lowered(boxes)), prefetch(view.holder(offset))
        )

    own = {
        "piece": slot_rows,
        "piece_box": slot_boxes,
        "piece_step": ceil_div(volume.block, line),
        "piece_line": width,
    }
    return stage(f"{view.memory.name}_prefetch", outer | slots | own, fetch, whole_from="piece")


def after(fetches: Sequence[Stage], at: At, value: Expr) -> Expr:
    """`value`, made a consumer of its slot's prefetches so that a schedule can place them beside it."""
    for fetch in fetches:
        value = tirx.call_pure_extern(
            dtype_of(value), AFTER, fetch(at, piece=0, piece_box=0, piece_step=0, piece_line=0), value
        )
    return value


def claiming(value: Expr, ahead: int = 0) -> Expr:
    """`value`, whose statement also fetches into L1 the cell of its own stage that lies `ahead` of this one.

    Even the very cell gains: Intel's cores wait for the lines of scattered stores one at a time.
    """
    return tirx.call_pure_extern(dtype_of(value), CLAIMING, index(ahead), value)


def fetching(view: View, cell: Sequence[Expr], wanted: Expr, value: Expr) -> Expr:
    """`value`, whose statement also fetches the line of the view's (n, c, d, h, w) where `wanted` holds."""
    for stored, holds in view.holders(cell):
        value = tirx.call_pure_extern(dtype_of(value), FETCHING, stored, all_of(wanted, holds), value)
    return value
