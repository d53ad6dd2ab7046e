"""Operators that repeat cells."""

import math

import numpy as np

from tvm_ops.graph.rearrangement import Walk
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.formulas import broadcast
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import settled
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, extents
from tvm_ops.problem.sizes import is_open


@reads("Expand")
def _expand(builder: Builder, x: Value, shape: Value) -> Value:
    sizes = broadcast(builder, [x.shape, tuple(extents(shape, "a shape"))])
    x = reshaped(x, (1,) * (len(sizes) - x.ndim) + x.shape)
    if not isinstance(x, Tensor) and not any(map(is_open, sizes)):
        builder.spend(abs(math.prod(sizes)) * x.itemsize)
        return settled(np.broadcast_to(x, sizes))
    walks = [
        (Walk(axis, 0, size) if own == 1 else Walk(axis, 1, own),)
        for axis, (own, size) in enumerate(zip(x.shape, sizes, strict=True))
    ]
    y = builder.walked(builder.tensor(x), walks)
    if y is not x:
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
    if not isinstance(x, Tensor) and not any(map(is_open, times)):
        builder.spend(x.nbytes * math.prod(max(abs(count), 1) for count in times))
        return settled(np.tile(x, times))
    walks = [(Walk(axis, 0, times[axis]), Walk(axis, 1, size)) for axis, size in enumerate(x.shape)]
    return builder.walked(builder.tensor(x), walks)
