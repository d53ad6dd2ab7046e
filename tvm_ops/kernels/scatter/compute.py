"""The gradient of max pooling, by adding each window's gradient to the cell that its index names."""

import math

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Stage, Task, own_memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if, put
from tvm_ops.kernels.stages.prefetch import after, line_elements, prefetch_stage
from tvm_ops.kernels.stages.status import report
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.tiling import in_one_row
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import ceil_div, round_up
from tvm_ops.problem.status import Status

_PREFETCH_DISTANCE = 24  # rows. A task's rows are strided, and the hardware does not prefetch those
_CLEARED_VECTORS = 1024  # by one task


class Scatter:
    """A task owns whole volumes of some `channels`, so it races with none.

    It sums in its scratch and copies that out, or `in_place` after a launch that clears grad_x.
    """

    def __init__(
        self, problem: Pooling, channels: int, register: int, in_place: bool, streamed: Expr
    ) -> None:
        operands = (*problem.inputs, *problem.outputs)
        grad_y, indices, grad_x = (View.of(in_one_row(operand)) for operand in operands)
        dtype = "float64" if problem.x_dtype == "float64" else "float32"
        zero, (cells, windows) = tirx.const(0, dtype), (math.prod(size) for size in problem.sizes)
        task = Task(item=problem.batch, part=ceil_div(problem.channels, channels))
        volume = {"row": round_up(cells, register), "channel": channels}
        sums = own_memory("sums", volume, dtype)
        self.register = register

        def place(at: At, position: Expr) -> list[Expr]:
            return [task.item, task.part * channels + at.channel, 0, 0, position]

        def prefetches(view: View) -> Stage:
            line = line_elements(view)

            def fetch(at: At) -> tuple[Expr, Expr]:
                cell = place(at.moved(channel=at.piece_line * line), at.row + _PREFETCH_DISTANCE)
                return view.cell(cell), True

            axes = {"row": windows, "piece": 1, "piece_line": ceil_div(channels, line)}
            return prefetch_stage(view.memory, axes, fetch)

        self.fetches = [prefetches(indices), prefetches(grad_y)] if problem.layout == "NDHWC" else []

        def add(at: At) -> Expr:
            window = place(at, at.row)
            where, grad = indices.cell(window), after(self.fetches, at, grad_y.read(window, dtype))
            inside = tirx.reinterpret("uint64", where) < index(cells).astype("uint64")
            total = grad_x.cell(place(at, where)) if in_place else sums(at, row=where)
            puts = put(total, total + grad, inside) + report(Status.INDEX_OUT_OF_RANGE, tirx.Not(inside))
            return only_if(window[1] < lowered(problem.channels), puts)

        def write(at: At) -> Expr:
            cell = place(at, at.row)
            return grad_x.write(
                cell, sums(at), all_of(cell[1] < lowered(problem.channels), at.row < lowered(cells)), streamed
            )

        self.added = stage("added", {"row": windows, "channel": channels}, add)
        if not in_place:
            self.copies = [
                stage("cleared", volume, lambda at: put(sums(at), zero)),
                stage("result", volume, write),
            ]
            self.launches = [Launch(task, self.copies[0], self.added, self.copies[1])]
            return
        clearing = Task(part=ceil_div(problem.x.elements, _CLEARED_VECTORS * register))

        def clear(at: At) -> Expr:
            offset = (clearing.part * _CLEARED_VECTORS + at.row) * register + at.channel
            return put(grad_x.memory(offset=offset), zero, offset < lowered(problem.x.elements), streamed)

        self.copies = [stage("cleared", {"row": _CLEARED_VECTORS, "channel": register}, clear)]
        self.launches = [Launch(clearing, *self.copies), Launch(task, self.added)]
