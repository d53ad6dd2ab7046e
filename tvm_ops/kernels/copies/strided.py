"""Strided copies and padding, which fill their result through an index map."""

import math
from collections.abc import Callable
from dataclasses import replace

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Task, flatten, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, in_whole_lines, index, only_if, put
from tvm_ops.kernels.stages.views import encode, flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES, Operand
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open, larger, smaller
from tvm_ops.schedules.elementwise import schedule_elementwise

_TASK_CELLS = 8192
_CROSSING_CELLS = 32  # along a row, where each comes from a line of its own


class _Blocks:
    """Of y, one for each task. `order` lists the axes from the outermost loop to that of the vectors."""

    def __init__(self, y: Operand, machine: Machine, contiguous: int | None = None) -> None:
        """`contiguous` is the axis that x is best read along, if that is not the last."""
        shape, last, lanes = y.shape, len(y.shape) - 1, machine.lanes(max(ITEM_BYTES[y.dtype], 4))
        inner = [last] if contiguous is None else [contiguous, last]
        self.order = [axis for axis in range(last) if axis not in inner] + inner
        self.lanes = lanes if is_open(shape[-1]) else min(lanes, shape[-1])
        longest = _TASK_CELLS if contiguous is None else _CROSSING_CELLS
        self.vectors = smaller(ceil_div(shape[-1], self.lanes), ceil_div(longest, self.lanes))
        self.sizes = {last: self.vectors * self.lanes}
        room = larger(_TASK_CELLS // self.sizes[last], 1)
        for axis in reversed(self.order[:-1]):
            self.sizes[axis] = smaller(shape[axis], room)
            room = larger(room // self.sizes[axis], 1)
        self.grid = {f"block{axis}": ceil_div(shape[axis], self.sizes[axis]) for axis in self.order}


def _filled(
    y: Operand, value: Callable[[list[Expr], Expr], Expr], blocks: _Blocks, machine: Machine, knobs: Knobs
) -> list[Launch]:
    """y holds value(the first cell of a vector, the lane)."""
    row_bytes = y.shape[-1] * ITEM_BYTES[y.dtype]
    streamed = bool(knobs["streamed"]) and in_whole_lines(row_bytes, y.nbytes, machine.streamed_bytes)
    task, target, last = Task(**blocks.grid), flat(y), blocks.order[-1]

    def result(at: At) -> Expr:
        steps = [*(at[f"axis{axis}"] for axis in range(last)), at.vector * blocks.lanes]
        cell = [task[f"block{axis}"] * index(blocks.sizes[axis]) + step for axis, step in enumerate(steps)]
        needed = all_of(*(place < index(size) for place, size in zip(cell, y.shape, strict=True)))
        live = divides(blocks.lanes, y.shape[-1]) or cell[-1] + at.lane < index(y.shape[-1])
        offset = flatten(cell, y.shape) + at.lane
        return only_if(needed, put(target(offset=offset), value(cell, at.lane), live, streamed))

    axes = {f"axis{axis}": blocks.sizes[axis] for axis in blocks.order[:-1]}
    launch = Launch(task, stage("result", axes | {"vector": blocks.vectors, "lane": blocks.lanes}, result))
    schedule_elementwise(launch)
    return [launch]


def _contiguous_axis(problem: StridedCopy) -> int | None:
    """That of a transposition."""
    near = [axis for axis, stride in enumerate(problem.strides) if stride in (1, -1)]
    last = problem.strides[-1]
    return near[-1] if near and (is_open(last) or abs(last) > 4) else None


def strided_copy(problem: StridedCopy, machine: Machine, knobs: Knobs) -> list[Launch]:
    blocks = _Blocks(problem.outputs[0], machine, _contiguous_axis(problem))
    x, strides = flat(*problem.inputs), [index(stride) for stride in problem.strides]

    def value(cell: list[Expr], lane: Expr) -> Expr:
        first = sum(
            (place * stride for place, stride in zip(cell, strides, strict=True)), index(problem.start)
        )
        return x(offset=first + lane * strides[-1])

    return _filled(problem.outputs[0], value, blocks, machine, knobs)


def _folded(place: Expr, size: Extent, mode: str) -> Expr:
    """The cell of x that stands for one beyond its edges."""
    last = index(size - 1)
    if mode == "edge":
        return te.min(te.max(place, 0), last)
    if mode == "wrap":
        return place % index(size)
    turn = place % te.max(2 * last, 1)
    return te.min(turn, 2 * last - turn)


def _with_long_rows(problem: Pad) -> Pad:
    """Joins the last axes that stay as they are. A constant pads them along with the axis before them."""
    kept = max(problem.changed_axes - (problem.mode == "constant"), 0)
    if kept == len(problem.shape):
        return problem
    shape, out = ((*sizes[:kept], math.prod(sizes[kept:])) for sizes in (problem.shape, problem.out))
    before = (*problem.before[:kept], problem.before[kept] * math.prod(problem.shape[kept + 1 :]))
    return replace(problem, shape=shape, out=out, before=before)


def pad(problem: Pad, machine: Machine, knobs: Knobs) -> list[Launch]:
    problem = _with_long_rows(problem)
    x, shape, blocks = flat(*problem.inputs), problem.shape, _Blocks(problem.outputs[0], machine)

    def inside(axis: int, place: Expr, cells: int = 1) -> Expr:
        return axis >= problem.changed_axes or all_of(place >= 0, place + cells <= index(shape[axis]))

    def either(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
        return then if condition is True else te.if_then_else(condition, then, otherwise)

    def value(cell: list[Expr], lane: Expr) -> Expr:
        *row, first = (place - index(before) for place, before in zip(cell, problem.before, strict=True))
        whole, column = inside(len(row), first, blocks.lanes), first + lane
        if problem.mode == "constant":
            fill = encode(tirx.const(problem.value, "float64"), problem.dtype)
            read = x(offset=flatten([*row, column], shape))
            in_row = either(whole, read, either(inside(len(row), column), read, fill))
            return either(all_of(*map(inside, range(len(row)), row)), in_row, fill)
        row = [
            either(inside(axis, at), at, _folded(at, shape[axis], problem.mode))
            for axis, at in enumerate(row)
        ]
        beyond = x(offset=flatten([*row, _folded(column, shape[-1], problem.mode)], shape))
        return either(whole, x(offset=flatten([*row, column], shape)), beyond)

    return _filled(problem.outputs[0], value, blocks, machine, knobs)
