"""Fetches the next block's data while this one is being summed.

A task alternates between moving data and arithmetic. Without this, memory idles during the one and the
multipliers during the other.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_ops.kernels.stages.markers import AFTER, PREFETCH, Expr, Tensor, dtype_of, index, only_if, stage
from tvm_ops.kernels.stages.views import View, flatten, unflatten
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.sizes import ceil_div

_PIECE_LINES = 12  # about as many misses as a core keeps in flight

# (lead, which box, (n, d, h) within it) -> the (n, c, d, h, w) where that row starts
RowStart = Callable[[Sequence[Expr], Expr, Sequence[Expr]], Sequence[Expr]]


def prefetch(cell: Expr) -> Expr:
    """The body of a stage that fetches a cell's line."""
    return tirx.call_pure_extern("int32", PREFETCH, cell)


def prefetches(
    name: str,
    view: View,
    lead: Sequence[int],
    slots: Sequence[int],
    boxes: int,
    box: Sequence[int],
    start: RowStart,
) -> Tensor:
    """Shares `boxes` (n, c, d, h, w) boxes among slots. Indexed (lead..., slots..., piece, line)."""
    volume, line = view.strided, LINE_BYTES // ITEM_BYTES[view.dtype]
    n, channels, d, h, width = box
    if 2 * channels > volume.block:  # whole rows of each run of channels
        runs, run_step, length = ceil_div(channels, volume.block), volume.strides[1], width * volume.block
    else:
        runs, run_step, length = width, volume.strides[4], channels
    lines = ceil_div(length, line)
    run_pieces = ceil_div(lines, _PIECE_LINES)
    piece_lines = ceil_div(lines, run_pieces)
    grid = (boxes, n, d, h, runs, run_pieces)
    slot_pieces = ceil_div(math.prod(grid), math.prod(slots))

    def fetch(*indices: Expr) -> Expr:
        number = flatten(indices[len(lead) : -1], (*slots, slot_pieces))
        which, *rows, run, piece = unflatten(number, grid)
        offset = volume.offset(start(indices[: len(lead)], which, rows)) + run * run_step
        cell = view.tensor[index(offset + (piece * piece_lines + indices[-1]) * line)]
        return only_if(number < math.prod(grid), prefetch(cell))

    return stage(name, (*lead, *slots, slot_pieces, piece_lines), fetch, whole=2)


def after(fetches: Sequence[Tensor], slot: Sequence[Expr], value: Expr) -> Expr:
    """`value`, made a consumer of the slot's prefetches so that a schedule can place them beside it."""
    for fetch in fetches:
        value = tirx.call_pure_extern(dtype_of(value), AFTER, fetch[(*slot, 0, 0)], value)
    return value
