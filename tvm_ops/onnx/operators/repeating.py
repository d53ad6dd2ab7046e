"""Operators that repeat cells."""

import math

import numpy as np

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import broadcast
from tvm_ops.onnx.operators.size_arithmetic import settled
from tvm_ops.onnx.registry import folds
from tvm_ops.onnx.values import Value, integers


def _spread(builder: Builder, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    builder.spend(abs(math.prod(shape)) * x.itemsize)
    return settled(np.broadcast_to(x, shape))


@folds("Expand")
def _expand(builder: Builder, x: np.ndarray, shape: Value) -> Value:
    return _spread(builder, x, broadcast(builder, [x.shape, tuple(integers(shape, "a shape"))]))


@folds("ConstantOfShape")
def _constant_of_shape(builder: Builder, shape: Value, *, value: np.ndarray | None = None) -> Value:
    return _expand(builder, np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@folds("Tile")
def _tile(builder: Builder, x: np.ndarray, repeats: Value) -> Value:
    times = integers(repeats, "a count")
    if len(times) != x.ndim:
        raise ValueError(f"it needs a count for each of {x.ndim} axes, not {len(times)}")
    builder.spend(x.nbytes * abs(math.prod(times)))
    return settled(np.tile(x, times))
