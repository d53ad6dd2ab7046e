"""The gradient of max pooling, by adding each window's gradient to the cell that its index names."""

import math
from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.compute.access import View
from tvm_ops.compute.markers import Expr, Tensor, all_of, only_if, over, put, stage, status_word
from tvm_ops.compute.tiles import anywhere
from tvm_ops.problem.base import ceil_div, round_up
from tvm_ops.problem.pool import Pooling
from tvm_ops.tiling.tiles import in_one_row

# Strided rows are first copied this many at a time, so that their cache misses overlap.
_ROWS = 64


def scatter(problem: Pooling, channels: int, register: int, stream: bool) -> tuple[list[Tensor], Tensor]:
    """The operands and the result. A task owns whole volumes of some `channels`, so it races with no other."""
    operands = (*problem.inputs, *problem.outputs)
    grad_y, indices, grad_x = (View.of(in_one_row(operand)) for operand in operands)
    status, dtype = status_word(), "float64" if problem.x_dtype == "float64" else "float32"
    cells, windows = (math.prod(size) for size in problem.sizes)
    tasks = (problem.batch, ceil_div(problem.channels, channels))
    shape = (*tasks, round_up(cells, register), channels)
    sums = stage("sums", shape, lambda *_: tirx.const(0, dtype))
    rows = min(windows, _ROWS)
    batch, row, channel = over(ceil_div(windows, rows), "batch"), over(rows, "row"), over(channels, "channel")

    def fetched(name: str, view: View, dtype: str) -> Callable[..., Expr]:
        def read(item: Expr, part: Expr, batch: Expr, row: Expr, lane: Expr) -> Expr:
            at = (item, part * channels + lane, 0, 0, batch * rows + row)
            return only_if(at[-1] < windows, view.read(at, dtype, at[1] < problem.channels))

        return stage(name, (*tasks, ceil_div(windows, rows), rows, channels), read) if channels > 1 else read

    where, grads = fetched("where", indices, "int64"), fetched("grads", grad_y, dtype)

    def add(item: Expr, part: Expr) -> Expr:
        at = (item, part, batch, row, channel)
        inside = tirx.reinterpret("uint64", where(*at)) < tirx.const(cells, "uint64")
        total = sums(item, part, anywhere(where(*at)), channel)
        added = put(total, total + grads(*at), inside)
        reported = put(status[0], tirx.const(1, "int32"), tirx.Not(inside))
        return te.sum(only_if(batch * rows + row < windows, added + reported), axis=[batch, row, channel])

    added = stage("added", tasks, add)

    def write(item: Expr, part: Expr, cell: Expr, lane: Expr) -> Expr:
        at = (item, part * channels + lane, 0, 0, cell)
        value = sums(item, part, anywhere(cell), anywhere(lane))
        # Reading `added` only orders the stages.
        return grad_x.write(at, value, all_of(at[1] < problem.channels, cell < cells), stream) + added(
            item, part
        )

    return [grad_y.tensor, indices.tensor, grad_x.tensor, status], stage("grad_x", shape, write)
