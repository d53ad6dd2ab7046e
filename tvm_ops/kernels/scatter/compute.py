"""The gradient of max pooling, by adding each window's gradient to the cell that its index names."""

import math
from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.stages.markers import Expr, Tensor, all_of, only_if, over, put, stage, status_word
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.fields import anywhere
from tvm_ops.kernels.tiled.tiling import in_one_row
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import ceil_div, round_up

# Strided rows are first copied this many at a time, so that their cache misses overlap.
_ROWS = 64
_CLEARED_VECTORS = 1024  # by one task


def scatter(
    problem: Pooling, channels: int, register: int, in_place: bool, stream: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The operands and the results. A task owns whole volumes of some `channels`, so it races with none.

    It sums in its scratch and copies that out, or `in_place` after a pass that clears grad_x.
    """
    operands = (*problem.inputs, *problem.outputs)
    grad_y, indices, grad_x = (View.of(in_one_row(operand)) for operand in operands)
    status, dtype = status_word(), "float64" if problem.x_dtype == "float64" else "float32"
    tensors, zero = [grad_y.tensor, indices.tensor, grad_x.tensor, status], tirx.const(0, dtype)
    cells, windows = (math.prod(size) for size in problem.sizes)
    tasks = (problem.batch, ceil_div(problem.channels, channels))
    shape = (*tasks, round_up(cells, register), channels)
    sums = stage("sums", shape, lambda *_: zero)
    rows = min(windows, _ROWS)
    steps = (ceil_div(windows, rows), rows, channels)

    def fetched(name: str, view: View, dtype: str) -> Callable[..., Expr]:
        def read(item: Expr, part: Expr, batch: Expr, row: Expr, lane: Expr) -> Expr:
            at = (item, part * channels + lane, 0, 0, batch * rows + row)
            return only_if(at[-1] < windows, view.read(at, dtype, at[1] < problem.channels))

        return stage(name, (*tasks, *steps), read) if channels > 1 else read

    where, grads = fetched("where", indices, "int64"), fetched("grads", grad_y, dtype)

    def add(item: Expr, part: Expr, batch: Expr, row: Expr, channel: Expr) -> Expr:
        at, own = (item, part, batch, row, channel), part * channels + channel
        inside, cell = (
            tirx.reinterpret("uint64", where(*at)) < tirx.const(cells, "uint64"),
            anywhere(where(*at)),
        )
        total = grad_x.cell((item, own, 0, 0, cell)) if in_place else sums(item, part, cell, channel)
        puts = put(total, total + grads(*at), inside) + put(
            status[0], tirx.const(1, "int32"), tirx.Not(inside)
        )
        needed = all_of(batch * rows + row < windows, own < problem.channels)
        return only_if(needed, puts)

    def clear(task: Expr, vector: Expr, lane: Expr) -> Expr:
        at = (task * _CLEARED_VECTORS + vector) * register + lane
        return put(grad_x.tensor[at], zero, at < problem.x.elements, stream)

    def write(item: Expr, part: Expr, cell: Expr, lane: Expr) -> Expr:
        at = (item, part * channels + lane, 0, 0, cell)
        value, valid = (
            sums(item, part, anywhere(cell), anywhere(lane)),
            all_of(at[1] < problem.channels, cell < cells),
        )
        return grad_x.write(at, value, valid, stream) + added(item, part)  # which only orders the stages

    if in_place:
        clearing = (ceil_div(problem.x.elements, _CLEARED_VECTORS * register), _CLEARED_VECTORS, register)
        return tensors, [stage("cleared", clearing, clear), stage("added", (*tasks, *steps), add)]
    axes = [over(extent) for extent in steps]
    added = stage("added", tasks, lambda item, part: te.sum(add(item, part, *axes), axis=axes))
    return tensors, [stage("grad_x", shape, write)]
