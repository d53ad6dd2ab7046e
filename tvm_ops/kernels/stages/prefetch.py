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
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, usual

_PIECE_LINES = 12  # about as many misses as a core keeps in flight
Line = tuple[View, Sequence[Expr]]  # by the (n, c, d, h, w) of a cell in it


def prefetch(cell: Expr) -> Expr:
    """The body of a stage that fetches a cell's line."""
    return tirx.call_pure_extern("int32", PREFETCH, cell)


def prefetch_stage(array: Stage, axes: Axes, fetch: Callable[[At], tuple[Expr, Expr]]) -> Stage:
    """`fetch` gives a cell, and whether it is wanted. The last `axes` go from `piece` to `piece_line`."""

    def body(at: At) -> Expr:
        cell, wanted = fetch(at)
        return only_if(wanted, prefetch(cell))

    return stage(f"{array.name}_prefetch", axes, body, whole_from="piece")


def line_elements(view: View) -> int:
    return LINE_BYTES // ITEM_BYTES[view.dtype]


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
    volume, line = view.strided, line_elements(view)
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

    def fetch(at: At) -> tuple[Expr, Expr]:
        number = flatten([at[axis] for axis in slots], list(slots.values()))
        which, n, d, h, run, piece = unflatten(number, grid)
        row = volume.offset(box.start(at.moved(box=which, **each("cell", (n, d, h, 0)))), lowered)
        offset = row + run * lowered(run_step) + (piece * piece_lines + at.piece_line) * line
        return view.holder(offset), all_of(wanted, number < math.prod(grid))

    return prefetch_stage(view.memory, outer | slots | {"piece_line": piece_lines}, fetch)


def _of_open_array(view: View, box: Box, outer: Axes, slots: Axes, boxes: Extent, wanted: Expr) -> Stage:
    """With open channels, which lie last and are fetched in full. A slot has the same rows of several boxes,
    so that no division is by an open count."""
    volume, line = view.strided, line_elements(view)
    rows, width, count = (box.extents[0], *box.extents[2:4]), box.extents[4], math.prod(slots.values())
    sharers, slot_rows = max(1, count // math.prod(rows)), ceil_div(math.prod(rows), count)
    slot_boxes = ceil_div(boxes, sharers)

    def fetch(at: At) -> tuple[Expr, Expr]:
        slot = flatten([at[axis] for axis in slots], list(slots.values()))
        row, which = (
            slot // sharers * slot_rows + at.piece,
            slot % sharers * lowered(slot_boxes) + at.piece_box,
        )
        start = box.start(at.moved(box=which, **each("cell", (*unflatten(row, rows), 0))))
        offset = (
            volume.offset((start[0], 0, *start[2:]), lowered) + (at.piece_step * width + at.piece_line) * line
        )
        return view.holder(offset), all_of(wanted, row < math.prod(rows), which < lowered(boxes))

    own = {
        "piece": slot_rows,
        "piece_box": slot_boxes,
        "piece_step": ceil_div(volume.block, line),
        "piece_line": width,
    }
    return prefetch_stage(view.memory, outer | slots | own, fetch)


def prefetch_runs(
    view: View, outer: Axes, runs: int, cells: int, start: Callable[[At], Sequence[Expr]],
    needed: Callable[[At], Expr],
) -> Stage:  # fmt: skip
    """All channels of some runs of cells, with a share for each step of the outer axis `vector`.

    `start` gives the (n, d, h, w) where the run `piece` starts.
    """
    line = line_elements(view)
    share = ceil_div(cells * usual(view.strided.shape[1]), usual(outer["vector"]) * line)

    def fetch(at: At) -> tuple[Expr, Expr]:
        n, *cell = start(at)
        offset = view.strided.offset((n, 0, *cell), lowered) + (at.vector * share + at.piece_line) * line
        return view.memory(offset=offset), needed(at)

    return prefetch_stage(view.memory, outer | {"piece": runs, "piece_line": share}, fetch)


def after(fetches: Sequence[Stage], at: At, value: Expr) -> Expr:
    """`value`, made a consumer of its slot's prefetches so that a schedule can place them beside it."""
    for fetch in fetches:
        value = tirx.call_pure_extern(
            dtype_of(value), AFTER, fetch(at, piece=0, piece_box=0, piece_step=0, piece_line=0), value
        )
    return value


def claiming(value: Expr, distance: int = 0) -> Expr:
    """`value`, whose statement also fetches into L1 the cell of its own stage that lies that `distance` on.

    Even the very cell gains: Intel's cores wait for the lines of scattered stores one at a time.
    """
    return tirx.call_pure_extern(dtype_of(value), CLAIMING, index(distance), value)


def fetching_cell(cell: Expr, wanted: Expr, value: Expr) -> Expr:
    """`value`, whose statement also fetches the line of a stage's cell where `wanted` holds."""
    return tirx.call_pure_extern(dtype_of(value), FETCHING, cell, wanted, value)


def fetching(view: View, cell: Sequence[Expr], wanted: Expr, value: Expr) -> Expr:
    """`value`, whose statement also fetches the line of the view's (n, c, d, h, w) where `wanted` holds."""
    for stored, holds in view.holders(cell):
        value = fetching_cell(stored, all_of(wanted, holds), value)
    return value


def lines_from(view: View, cell: Sequence[Expr], elements: int) -> list[Line]:
    """Those of a channels-last run. Its channel may count on through later cells."""
    n, channel, *rest = cell
    return [(view, (n, channel + first, *rest)) for first in range(0, elements, line_elements(view))]


def with_prefetches(rows: int, at: At, lines: Sequence[Line], value: Expr) -> Expr:
    """`value`, a factor of a sum's step, with the lines' prefetches spread over the register tile's rows.

    Many at once would stall when the core's few miss buffers are full. A layer with little arithmetic for
    each byte then takes as long as its traffic and its sums together.
    """
    for number, (view, cell) in enumerate(lines):
        is_due = tirx.And(tirx.EQ(at.row, index(number * rows // len(lines))), at.column < 1)
        value = fetching(view, cell, is_due, value)
    return value
