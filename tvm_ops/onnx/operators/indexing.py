"""Operators that read or write the cells that arrays of indices name."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.size_arithmetic import settled
from tvm_ops.onnx.registry import folds
from tvm_ops.onnx.values import Value, axis_of, constant

Reduction = Literal["none", "add", "mul", "max", "min"]
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _cells(x: Any, coordinates: Sequence[Any]) -> tuple[int, ...]:
    return (*np.broadcast_shapes(*(each.shape for each in coordinates)), *x.shape[len(coordinates) :])


def _picked(builder: Builder, x: Any, coordinates: Sequence[Any]) -> Value:
    """x[coordinates], with one array for each leading axis."""
    builder.spend(x.itemsize * math.prod(_cells(x, coordinates)))
    return settled(x[(*coordinates, ...)])


def _assigned(builder: Builder, x: Any, coordinates: Sequence[Any], updates: Any, reduction: str) -> Value:
    """A copy of x, with x[coordinates] = updates."""
    if updates.shape != _cells(x, coordinates):
        raise ValueError(f"its updates must have shape {_cells(x, coordinates)}, not {updates.shape}")
    builder.spend(x.nbytes + updates.nbytes)
    y = x.astype(np.result_type(x, updates))
    if reduction == "none":
        y[tuple(coordinates)] = updates
    else:
        _UFUNCS[reduction].at(y, tuple(coordinates), updates)
    return settled(y)


def _places(builder: Builder, shape: Any, axis: int) -> Value:
    """Each cell's place along one axis of that shape."""
    builder.spend(8 * shape[axis])
    return np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))


def _of_tuples(builder: Builder, x: Value, indices: Any, batch_dims: int = 0) -> list[Value]:
    """The coordinates that the last axis of `indices` holds."""
    if not 0 <= batch_dims < indices.ndim or not 0 < indices.shape[-1] <= x.ndim - batch_dims:
        raise ValueError(f"indices of shape {indices.shape} do not fit a tensor of {x.ndim} axes")
    items = [_places(builder, indices.shape[:-1], axis) for axis in range(batch_dims)]
    return [*items, *np.moveaxis(constant(indices, "an index"), -1, 0)]


def _of_elements(builder: Builder, x: Value, indices: Value, axis: int) -> list[Value]:
    """On the other axes, each index stands for its own place."""
    if indices.ndim != x.ndim:
        raise ValueError(f"its indices must have {x.ndim} axes, not {indices.ndim}")
    axis, indices = axis_of(axis, x.ndim), constant(indices, "an index")
    return [indices if each == axis else _places(builder, indices.shape, each) for each in range(x.ndim)]


@folds("GatherND")
def _gather_nd(builder: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return _picked(builder, x, _of_tuples(builder, x, indices, batch_dims))


@folds("GatherElements")
def _gather_elements(builder: Builder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return _picked(builder, x, _of_elements(builder, x, indices, axis))


@folds("ScatterND")
def _scatter_nd(
    builder: Builder, x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    return _assigned(builder, x, _of_tuples(builder, x, indices), updates, reduction)


@folds("ScatterElements")
def _scatter_elements(
    builder: Builder,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Value:
    return _assigned(builder, x, _of_elements(builder, x, indices, axis), updates, reduction)
