"""Operators whose result follows from each cell's place."""

from typing import Literal

import numpy as np

from tvm_ops.onnx.building import Builder, held_as
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.functions import where
from tvm_ops.onnx.operators.indexing import hits, picked
from tvm_ops.onnx.operators.joining import unexpanded
from tvm_ops.onnx.operators.ranges import places
from tvm_ops.onnx.operators.reshaping import reshaped, transposed
from tvm_ops.onnx.operators.size_arithmetic import cast
from tvm_ops.onnx.operators.slicing import sliced
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.tensors import dtype_of
from tvm_ops.onnx.values import Tensor, Value, axis_of, extents


@reads("OneHot")
def _one_hot(builder: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (count,) = extents(depth if isinstance(depth, Tensor) else cast(builder, depth, "int64"), "a depth")
    if values.shape != (2,):
        raise ValueError(f"it needs two values, not shape {values.shape!s:.80}")
    axis = axis_of(axis, indices.ndim + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    off, on = (sliced(builder, values, {0: (at, 1, 1)}) for at in (0, 1))
    index = reshaped(indices, (*before, 1, *after))
    return where(builder, hits(builder, index, (*before, count, *after), axis), on, off)


@reads("Trilu")
def _triangle(builder: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = (places(builder, x.shape, axis_of(axis, x.ndim)) for axis in (-2, -1))
    diagonal = rows if k is None else combined("Add", builder, rows, reshaped(k, ()))
    dropped = "x1 x2 less" if upper else "x2 x1 less"
    return calculated(builder, f"{dropped} 0 x0 where", builder.tensor(x), columns, diagonal)


@reads("EyeLike")
def _eye(builder: Builder, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    if x.ndim != 2:
        raise ValueError(f"its input must have two axes, not {x.ndim}")
    rows, columns = (builder.tensor(places(builder, x.shape, axis)) for axis in (0, 1))
    held = held_as(dtype_of(dtype) if dtype else builder.types[0])
    return calculated(builder, f"x1 x0 sub {k} equal {held}", rows, columns)


@reads("ReverseSequence")
def _reverse_sequence(
    builder: Builder, x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    if x.ndim < 2 or lengths.ndim != 1 or batch_axis == time_axis:
        raise ValueError("it needs an axis of items, another of time, and one length for each item")
    builder.require(lengths.shape[0], x.shape[batch_axis], "it needs one length for each item", equal=True)
    size, lengths = x.shape[time_axis], unexpanded(builder, lengths)
    if _is_size(builder, lengths, size):  # which is how Keras converters flip
        return sliced(builder, x, {time_axis: (size - 1, -1, size)})
    lengths = reshaped(converted(builder, lengths, "int64"), (lengths.shape[0], 1)[: 1 + time_axis])
    item, time = (places(builder, x.shape[:2], axis) for axis in (batch_axis, time_axis))
    time = calculated(builder, "x0 x1 less x1 1 sub x0 sub x0 where", builder.tensor(time), lengths)
    return picked(builder, x, [item, time] if time_axis else [time, item], x.shape[:2])


def _is_size(builder: Builder, value: Value, size: object) -> bool:
    if isinstance(value, np.ndarray):
        return all(each == size for each in value.ravel().tolist())
    return value.shape == (1,) and getattr(builder.graph.nodes[value.value].operator, "start", None) == size


@reads(DepthToSpace=True, SpaceToDepth=False)
def _shuffle(
    to_space: bool, builder: Builder, x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Value:
    if x.ndim != 4 or blocksize < 1:
        raise ValueError(f"it needs four axes and a positive blocksize, not {x.ndim} and {blocksize}")
    (n, c, h, w), b = x.shape, blocksize
    for size, part in [(c, b * b)] if to_space else [(h, b), (w, b)]:
        builder.require(size // part * part, size, f"an axis is no multiple of {part}", equal=True)
    c, h, w = (c // b**2, h, w) if to_space else (c, h // b, w // b)
    sizes = {"n": n, "c": c, "h": h, "w": w, "y": b, "x": b}
    source, target = ("nyxchw" if mode == "DCR" else "ncyxhw", "nchywx")[:: 1 if to_space else -1]
    y = transposed(builder, reshaped(x, [sizes[each] for each in source]), perm=[*map(source.index, target)])
    return reshaped(y, (n, c, h * b, w * b) if to_space else (n, c * b * b, h, w))
