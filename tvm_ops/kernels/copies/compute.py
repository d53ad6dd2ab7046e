"""Copies through an index map."""

from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.copies.tiling import Blocks
from tvm_ops.kernels.stages.axes import At, Task, flatten, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, put
from tvm_ops.kernels.stages.views import encode, flat
from tvm_ops.problem.base import Operand
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.sizes import Extent, divides


def _filled(y: Operand, blocks: Blocks, value: Callable[[list[Expr], Expr], Expr], streamed: Expr) -> Launch:
    """y holds value(the first cell of a vector, the lane)."""
    task, target, last = Task(**blocks.grid), flat(y), blocks.order[-1]

    def result(at: At) -> Expr:
        steps = [*(at[f"axis{axis}"] for axis in range(last)), at.vector * blocks.lanes]
        cell = [task[f"block{axis}"] * index(blocks.sizes[axis]) + step for axis, step in enumerate(steps)]
        needed = all_of(*(place < index(size) for place, size in zip(cell, y.shape, strict=True)))
        live = divides(blocks.lanes, y.shape[-1]) or cell[-1] + at.lane < index(y.shape[-1])
        offset = flatten(cell, y.shape) + at.lane
        return only_if(needed, put(target(offset=offset), value(cell, at.lane), live, streamed))

    axes = {f"axis{axis}": blocks.sizes[axis] for axis in blocks.order[:-1]}
    return Launch(task, stage("result", axes | {"vector": blocks.vectors, "lane": blocks.lanes}, result))


def strided_copy(problem: StridedCopy, blocks: Blocks, streamed: Expr) -> Launch:
    x, strides = flat(*problem.inputs), [index(stride) for stride in problem.strides]

    def value(cell: list[Expr], lane: Expr) -> Expr:
        first = sum(
            (place * stride for place, stride in zip(cell, strides, strict=True)), index(problem.start)
        )
        return x(offset=first + lane * strides[-1])

    return _filled(problem.outputs[0], blocks, value, streamed)


def _folded(place: Expr, size: Extent, mode: str) -> Expr:
    """The cell of x that stands for one beyond its edges."""
    last = index(size - 1)
    if mode == "edge":
        return te.min(te.max(place, 0), last)
    if mode == "wrap":
        return place % index(size)
    turn = place % te.max(2 * last, 1)
    return te.min(turn, 2 * last - turn)


def pad(problem: Pad, blocks: Blocks, streamed: Expr) -> Launch:
    x, shape = flat(*problem.inputs), problem.shape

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

    return _filled(problem.outputs[0], blocks, value, streamed)
