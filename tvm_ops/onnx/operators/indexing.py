"""Operators that read or write the cells that arrays of indices name.

Each is NumPy's x[coordinates], where the coordinates are for neighbouring axes and broadcast to one shape.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tvm_ops.graph.lookup import Lookup, Scattering
from tvm_ops.graph.network import memory_order
from tvm_ops.graph.rearrangement import Rearrangement
from tvm_ops.graph.sequences import Progression
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.joining import expanded, joined, unexpanded
from tvm_ops.onnx.operators.padding import padded
from tvm_ops.onnx.operators.ranges import computed_sizes, places
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import is_less, known, settled
from tvm_ops.onnx.operators.slicing import sliced
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.values import Extents, Tensor, Value, axis_of, extents, is_constant, spliced, with_rank
from tvm_ops.problem.base import INTEGERS
from tvm_ops.problem.formula import MOST_INPUTS
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, is_open, surely

Reduction = Literal["none", "add", "mul", "max", "min"]
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_MOST_PICKS = 4  # that are copied one by one
_LONGEST_RAMP = 1 << 16  # that is looked for in a constant
_NOWHERE = -(2**40)  # an offset that no sum of others brings back into an array


class _Ramp(NamedTuple):
    """A coordinate that is start + step * the place along one axis of the indices, or along none."""

    axis: int | None
    start: Extent
    step: int = 1


def _as_ramp(builder: Builder, coordinate: Value, shape: Extents, size: Extent) -> _Ramp | None:
    """For an axis of that size, in which it is then required to lie."""
    long = [axis for axis, count in enumerate(with_rank(coordinate.shape, len(shape))) if count != 1]
    if len(long) > 1 or (not isinstance(coordinate, Tensor) and coordinate.size > _LONGEST_RAMP):
        return None
    if isinstance(coordinate, Tensor):
        made = builder.graph.nodes[coordinate.value].operator
        if not isinstance(made, Progression) or is_open(made.step):
            return None
        first, step, last = made.start, made.step, made.start + (made.count - 1) * made.step
        if not surely(0, first if step > 0 else last):
            return None
    else:
        cells = [index + is_less(builder, index, 0) * size for index in extents(coordinate, "an index")]
        first, last, step = cells[0], cells[-1], cells[1] - cells[0] if long else 1
        if is_open(step) or any(cell != first + at * step for at, cell in enumerate(cells)):
            return None
    for cell in (first, last):
        builder.require(0, cell, "an index is out of range")
        builder.require(cell, size - 1, "an index is out of range")
    return _Ramp(next(iter(long), None), first, step)


def _as_box(builder: Builder, coordinates: Sequence[Value], shape: Extents, sizes: Extents) -> Any:
    """A slice for each coordinate, if those name the same cells in the same order. Else None."""
    ramps = [_as_ramp(builder, each, shape, size) for each, size in zip(coordinates, sizes, strict=True)]
    found, long = list(filter(None, ramps)), [axis for axis, count in enumerate(shape) if count != 1]
    if None in ramps or [each.axis for each in found if each.axis is not None] != long:
        return None
    return [(start, step, 1 if axis is None else shape[axis]) for axis, start, step in found]


def _offsets(builder: Builder, coordinate: Value, size: Extent, stride: Extent) -> Value:
    """Far below zero for an index that is out of range."""
    length, times = (computed_sizes(builder, known([each], ()), "int64") for each in (size, stride))
    if is_constant(coordinate) and not is_open(size):
        if not -size <= coordinate.min() <= coordinate.max() < size:
            raise ValueError(f"an index is out of range for an axis of {size}")
        return combined("Mul", builder, coordinate.astype(np.int64) % size, times)
    index = converted(builder, coordinate, "int64")
    inside = "x0 x1 less 1 x0 x1 add 0 less sub min"
    return calculated(
        builder, f"{inside} x0 0 less x0 x1 add x0 where x2 mul {_NOWHERE} where", index, length, times
    )


def _rows(builder: Builder, coordinates: Sequence[Value], shape: Extents, sizes: Extents) -> Tensor:
    """The numbers of the cells that they name, in int32, with -1 for one that is out of range."""
    builder.require(math.prod(sizes), MAX_EXTENT, "there would be too many cells to index")
    terms = (_offsets(builder, x, sizes[at], math.prod(sizes[at + 1 :])) for at, x in enumerate(coordinates))
    total = functools.reduce(functools.partial(combined, "Add", builder), terms)
    total = (
        converted(builder, total, "int32")
        if is_constant(total)
        else calculated(builder, "x0 -1 max int32", total)
    )
    return builder.tensor(expanded(builder, total, shape))


def _checked(builder: Builder, coordinates: Sequence[Value], shape: Extents) -> list[Value]:
    """Each without the axes along which it is the same."""
    if not {*map(builder.dtype_of, coordinates)} <= {*INTEGERS, "object"}:
        raise ValueError("its indices must be integers")
    if 0 in shape:
        raise Unsupported("no indices")
    return [unexpanded(builder, each) for each in coordinates]


def picked(builder: Builder, x: Any, coordinates: Sequence[Any], shape: Extents, axis: int = 0) -> Value:
    """From that axis on. A computed index that is out of range gives zeros."""
    end = axis + len(coordinates)
    result, sizes = (*x.shape[:axis], *shape, *x.shape[end:]), x.shape[axis:end]
    if not isinstance(x, Tensor) and all(map(is_constant, coordinates)):
        builder.spend(x.itemsize * math.prod(result))
        return settled(x[(*[slice(None)] * axis, *coordinates, ...)])
    coordinates = _checked(builder, coordinates, shape)
    if box := _as_box(builder, coordinates, shape, sizes):
        return reshaped(sliced(builder, x, dict(enumerate(box, axis))), result)
    if len(coordinates) == 1 and not isinstance(only := coordinates[0], Tensor):  # noqa: SIM102
        if only.size == math.prod(shape) and only.size <= _MOST_PICKS:
            parts = (picked(builder, x, [cell], (1,), axis) for cell in only.reshape(-1, 1))
            return reshaped(joined(builder, *parts, axis=axis), result)
    (table, layout), (rows, order) = map(
        builder.dense, (builder.tensor(x), _rows(builder, coordinates, shape, sizes))
    )
    volume, leaving = builder.in_c_order(result, channels_last=end < x.ndim)
    counts = math.prod(x.shape[:axis]), math.prod(shape), math.prod(sizes), math.prod(x.shape[end:])
    value = builder.add(Lookup(volume, counts, (layout, order, leaving)), table, rows)
    return Tensor(value, result, memory_order(leaving))


def _assigned_box(builder: Builder, x: Value, box: Any, updates: Value, new: str) -> Value | None:
    """As one formula, of a mask along each axis that is cut. Exporters assign to a slice this way."""
    cuts = {axis: part for axis, part in enumerate(box) if (part[0], part[2]) != (0, x.shape[axis])}
    if any(step != 1 for _, step, _ in box) or len(cuts) > MOST_INPUTS - 2:
        return None
    ends = {axis: (start, x.shape[axis] - start - count) for axis, (start, _, count) in cuts.items()}
    masks = (
        reshaped(
            padded(builder, expanded(builder, np.ones(1, np.float32), (cuts[axis][2],)), {0: pair}),
            spliced((1,) * x.ndim, axis, x.shape[axis]),
        )
        for axis, pair in ends.items()
    )
    updates = padded(
        builder, updates, {axis: pair for axis, pair in ends.items() if updates.shape[axis] != 1}
    )
    mask = "".join(f" x{2 + number}" + " min" * (number > 0) for number in range(len(cuts)))
    return calculated(builder, f"{mask or 1} {new} x0 where", x, updates, *masks)


def assigned(
    builder: Builder, x: Any, coordinates: Sequence[Any], shape: Extents, updates: Any, reduction: str
) -> Value:
    """A copy of x, with x[coordinates] = updates. A computed index that is out of range is skipped."""
    sizes, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    if updates.ndim != len(shape) + len(rest) or builder.dtype_of(x) != builder.dtype_of(updates) != "object":
        raise ValueError(f"its updates must have {len(shape) + len(rest)} axes, and the type of its data")
    for given, wanted in zip(updates.shape, (*shape, *rest), strict=True):
        builder.require(given, wanted, "its updates and its indices differ in their sizes", equal=True)
    if all(map(is_constant, coordinates)) and not isinstance(x, Tensor) and not isinstance(updates, Tensor):
        builder.spend(x.nbytes + updates.nbytes)
        y = x.astype(np.result_type(x, updates))
        (_UFUNCS[reduction].at if reduction != "none" else operator.setitem)(y, tuple(coordinates), updates)
        return settled(y)
    if 0 in shape:
        return x
    coordinates = _checked(builder, coordinates, shape)
    if box := _as_box(builder, coordinates, shape, sizes):
        plain = unexpanded(builder, updates)
        kept = iter(own for own, count in zip(plain.shape, shape, strict=False) if count != 1)
        counts = [1 if count == 1 else next(kept) for _, _, count in box]
        plain = reshaped(plain, (*counts, *plain.shape[len(shape) :]))
        new = "x1" if reduction == "none" else f"x0 x1 {reduction}"
        if found := _assigned_box(builder, builder.tensor(x), box, plain, new):
            return found
    return scattered(builder, x, len(sizes), _rows(builder, coordinates, shape, sizes), updates, reduction)


def scattered(builder: Builder, x: Value, axes: int, rows: Tensor, updates: Value, reduction: str) -> Tensor:
    """A copy of x, with the updates in those cells of its first few axes. They are numbered in C order."""
    given = [rows, updates] if _is_zero(builder, x) else [rows, updates, x]
    values, layouts = zip(*(builder.dense(builder.tensor(each)) for each in given), strict=True)
    counts = math.prod(rows.shape), math.prod(x.shape[:axes]), math.prod(x.shape[axes:])
    volume, leaving = builder.in_c_order(x.shape)
    operator = Scattering(volume, counts, (*layouts, leaving), reduction)
    return Tensor(builder.add(operator, *values, dtype=builder.dtype_of(x)), x.shape, memory_order(leaving))


def _is_zero(builder: Builder, x: Value) -> bool:
    """Whether it is a constant of zeros, or a copy of one."""
    if isinstance(x, Tensor):
        node = builder.graph.nodes[x.value]
        found = builder.constants.get(node.inputs[0] if isinstance(node.operator, Rearrangement) else x.value)
        return found is not None and _is_zero(builder, found)
    return is_constant(x) and not x.any() and not np.signbit(x).any()


def _of_tuples(builder: Builder, x: Value, indices: Value, batch_dims: int = 0) -> list[Value]:
    """The coordinates that the last axis of `indices` holds, after those of each item."""
    *shape, count = indices.shape or (0,)
    if is_open(count):
        raise Unsupported("a number of coordinates that is open")
    if not 0 <= batch_dims < indices.ndim or not 0 < count <= x.ndim - batch_dims:
        raise ValueError(f"indices of shape {indices.shape!s:.80} do not fit a tensor of {x.ndim} axes")
    axis, parts = builder.stacks.get(indices, (-1, ())) if isinstance(indices, Tensor) else (-1, ())
    if axis != len(shape):
        parts = [sliced(builder, indices, {len(shape): (at, 1, 1)}) for at in range(count)]
    parts = [unexpanded(builder, each) if isinstance(each, Tensor) else each for each in parts]
    items = [places(builder, tuple(shape), axis) for axis in range(batch_dims)]
    return [*items, *(reshaped(each, each.shape[:-1]) for each in parts)]


def _of_elements(builder: Builder, x: Value, indices: Value, axis: int) -> list[Value]:
    """On the other axes, each index stands for its own place."""
    if indices.ndim != x.ndim:
        raise ValueError(f"its indices must have {x.ndim} axes, not {indices.ndim}")
    axis = axis_of(axis, x.ndim)
    return [indices if each == axis else places(builder, indices.shape, each) for each in range(x.ndim)]


def _on_truths(builder: Builder, reduction: Reduction) -> Reduction:
    return "max" if (reduction, builder.types[0]) == ("add", "bool") else reduction


@folds("Gather")
@reads("Gather")
def _gather(builder: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return picked(builder, x, [indices], indices.shape, axis_of(axis, x.ndim))


@folds("GatherND")
@reads("GatherND")
def _gather_nd(builder: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return picked(builder, x, _of_tuples(builder, x, indices, batch_dims), indices.shape[:-1])


@folds("GatherElements")
@reads("GatherElements")
def _gather_elements(builder: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return picked(builder, x, _of_elements(builder, x, indices, axis), indices.shape)


@folds("ScatterND")
@reads("ScatterND")
def _scatter_nd(
    builder: Builder, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    coordinates = _of_tuples(builder, x, indices)
    return assigned(builder, x, coordinates, indices.shape[:-1], updates, _on_truths(builder, reduction))


@folds("ScatterElements")
@reads("ScatterElements")
def _scatter_elements(
    builder: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0,
    reduction: Reduction = "none",
) -> Value:  # fmt: skip
    coordinates, axis = _of_elements(builder, x, indices, axis), axis_of(axis, x.ndim)
    reduction = _on_truths(builder, reduction)
    if indices.shape == updates.shape == spliced(x.shape, axis, 1) and isinstance(indices, Tensor):
        # One cell of each line, as for a one-hot label, is chosen by a comparison.
        (index,) = _checked(builder, [indices], indices.shape)
        new = "x1" if reduction == "none" else f"x0 x1 {reduction}"
        hit = hits(builder, index, x.shape, axis)
        return calculated(builder, f"x2 {new} x0 where", builder.tensor(x), unexpanded(builder, updates), hit)
    return assigned(builder, x, coordinates, indices.shape, updates, reduction)


def hits(builder: Builder, index: Value, shape: Extents, axis: int) -> Value:
    """Whether each cell of that shape lies at the index along the axis, counted from either end."""
    length = computed_sizes(builder, known([shape[axis]], ()), "int64")
    text = "x0 0 less x0 x2 add x0 where x1 equal"
    return calculated(builder, text, converted(builder, index, "int64"), places(builder, shape, axis), length)
