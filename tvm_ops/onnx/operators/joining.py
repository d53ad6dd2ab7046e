"""Operators that join tensors, or repeat one."""

import functools
import itertools
import math
import operator
from dataclasses import replace

import numpy as np

from tvm_ops.graph.movement import Concatenation, Padding
from tvm_ops.graph.rearrangement import Loop
from tvm_ops.onnx.building import Builder, fits_volume, identity_loops
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.broadcasting import broadcast, stretched
from tvm_ops.onnx.operators.padding import padded
from tvm_ops.onnx.operators.reshaping import five_runs, merged_shape, reshaped
from tvm_ops.onnx.operators.size_arithmetic import settled
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.values import (
    CHANNELS,
    Extents,
    Tensor,
    Value,
    axis_of,
    channels_at,
    extents,
    is_constant,
    spliced,
    volume_shape,
    with_rank,
)
from tvm_ops.problem.sizes import Extent, is_open, larger, smaller


@folds("Concat")
def _concat_known(builder: Builder, *parts: np.ndarray, axis: int) -> np.ndarray:
    builder.spend(sum(part.nbytes for part in parts))
    return settled(np.concatenate(parts, axis))


@reads("Concat")
def joined(builder: Builder, *given: Value, axis: int) -> Value:
    rank = given[0].ndim
    if any(part.ndim != rank for part in given):
        raise ValueError(f"its inputs have {', '.join(str(part.ndim) for part in given):.80} axes")
    axis = axis_of(axis, rank)
    parts = [part for part in given if part.shape[axis] != 0]
    if not parts or any(0 in part.shape for part in parts):
        raise ValueError("an axis would be empty (1 against 0)")
    columns = zip(*(part.shape for part in parts), strict=True)
    shape = [
        sum(sizes) if each == axis else builder.agreed(sizes, each) for each, sizes in enumerate(columns)
    ]
    if len(dtypes := {builder.dtype_of(part) for part in parts} - {"object"}) > 1:
        raise ValueError(f"its inputs have the types {', '.join(sorted(dtypes))}")
    if len(parts) == 1:
        return parts[0]
    y = _repeated(builder, parts, axis) or _rolled(builder, parts, axis)
    y = y or _side_by_side(builder, parts, axis, tuple(shape))
    if shape[axis] == len(parts):
        builder.stacks[y] = (axis, parts)
    return y


def _side_by_side(builder: Builder, parts: list[Value], axis: int, shape: Extents) -> Tensor:
    if not fits_volume(shape):
        runs = five_runs(shape, [np.sign(each - axis) for each in range(len(shape))])
        merged = [reshaped(part, merged_shape(part.shape, runs)) for part in parts]
        return replace(
            _side_by_side(builder, merged, runs.index([axis]), merged_shape(shape, runs)), shape=shape
        )
    if is_open(shape[axis]):  # only channels can be joined, and they are never open
        starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
        ends = ({axis: (start, shape[axis] - end)} for start, end in itertools.pairwise(starts))
        spread = (padded(builder, part, each, value=-0.0) for part, each in zip(parts, ends, strict=True))
        return builder.tensor(functools.reduce(functools.partial(combined, "Add", builder), spread))
    axis_map = builder.axis_map(next((part for part in parts if isinstance(part, Tensor)), parts[0]), shape)
    axis_map = axis_map if axis_map[axis] == CHANNELS else channels_at(axis, len(shape))
    shapes = [volume_shape(spliced(shape, axis, part.shape[axis]), axis_map) for part in parts]
    value = builder.add(Concatenation(), *(builder.volume(part, axis_map) for part in parts), shapes=shapes)
    return Tensor.on_axes(value, shape, axis_map)


def _repeated(builder: Builder, parts: list[Value], axis: int) -> Tensor | None:
    """Keras upsamples a fixed size by splitting an axis into its cells, and joining each several times."""
    cells = [builder.crops.get(part) if isinstance(part, Tensor) else None for part in parts]
    if not cells[0] or is_open(size := (whole := cells[0][0]).shape[axis]):
        return None
    times = len(parts) // size
    if cells != [(whole, {axis: (at, 1, 1)}) for at in range(min(size, len(parts))) for _ in range(times)]:
        return None
    loops = identity_loops(whole.shape)
    loops[axis] += (Loop(axis, 0, times),)
    return builder.strided_copy(whole, loops)


def _rolled(builder: Builder, parts: list[Value], axis: int) -> Tensor | None:
    """torch.roll joins two slices for each axis. Open axes would take five passes each that way."""
    cuts = [builder.crops.get(part) if isinstance(part, Tensor) else None for part in parts]
    if not cuts[0] or not is_open(size := (whole := cuts[0][0]).shape[axis]):
        return None
    shift = parts[-1].shape[axis]
    rest = 1 if shift == smaller(larger(size - 1, 0), size) else size - shift  # as Slice counts the last cell
    is_roll = cuts == [(whole, {axis: (shift, 1, rest)}), (whole, {axis: (0, 1, shift)})]
    if not is_roll or not fits_volume(whole.shape):
        return None
    source = builder.volume(whole, axis_map := builder.axis_map(whole))
    shifts = [shift if each == axis_map[axis] else 0 for each in range(5)]
    earlier, inputs = builder.graph.nodes[source][:2]
    if isinstance(earlier, Padding) and len(earlier.after) == 5 and earlier == Padding.rolling(earlier.after):
        source, shifts = inputs[0], list(map(operator.add, shifts, earlier.after))
    return Tensor.on_axes(builder.add(Padding.rolling(shifts), source), whole.shape, axis_map)


def _tiled(builder: Builder, x: Value, times: list[Extent]) -> Value:
    if not isinstance(x, Tensor) and not any(map(is_open, times)):
        builder.spend(x.nbytes * math.prod(max(abs(count), 1) for count in times))
        return settled(np.tile(x, times))
    loops = [(Loop(axis, 0, times[axis]), Loop(axis, 1, size)) for axis, size in enumerate(x.shape)]
    return builder.strided_copy(builder.tensor(x), loops)


def unexpanded(builder: Builder, x: Value) -> Value:
    """With one cell on each axis along which it is known to repeat."""
    if is_constant(x) and x.size:
        builder.spend(x.size)  # for the time
        for axis in range(x.ndim):
            bits = x.view(f"u{x.itemsize}")
            x = x.take([0], axis) if (bits == bits.take([0], axis)).all() else x
    elif isinstance(x, Tensor):
        origin = builder.origin(x)
        whole = origin.inputs[0] if origin.operator in ("Reshape", "Unsqueeze") else x
        if isinstance(whole, Tensor) and whole in builder.expansions and _long(whole.shape) == _long(x.shape):
            source = builder.expansions[whole]
            sizes = (own for own, size in zip(source.shape, whole.shape, strict=True) if size != 1)
            return reshaped(source, [1 if size == 1 else next(sizes) for size in x.shape])
    return x


def _long(shape: Extents) -> list[Extent]:
    return [size for size in shape if size != 1]


@reads("Expand")
def _expand(builder: Builder, x: Value, shape: Value) -> Value:
    return expanded(builder, x, tuple(extents(shape, "a shape")))


def expanded(builder: Builder, x: Value, shape: Extents) -> Value:
    sizes = broadcast(builder, [x.shape, shape], at_run_time=True)
    x = stretched(builder, reshaped(x, with_rank(x.shape, len(sizes))), sizes)
    y = _tiled(builder, x, [size if own == 1 else 1 for own, size in zip(x.shape, sizes, strict=True)])
    if isinstance(y, Tensor) and y is not x:
        builder.expansions[y] = x
    return y


@reads("ConstantOfShape")
def _constant_of_shape(builder: Builder, shape: Value, *, value: np.ndarray | None = None) -> Value:
    return _expand(builder, np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@reads("Tile")
def _tile(builder: Builder, x: Value, repeats: Value) -> Value:
    times = extents(repeats, "a count")
    if len(times) != x.ndim:
        raise ValueError(f"it needs a count for each of {x.ndim} axes, not {len(times)}")
    return _tiled(builder, x, times)
