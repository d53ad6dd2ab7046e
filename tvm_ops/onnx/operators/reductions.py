"""Reductions over whole axes."""

import functools
import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from tvm_ops.graph.pooling import AdaptivePooling, AxisSum
from tvm_ops.graph.sequences import Accumulation
from tvm_ops.onnx.building import Builder, fits_volume
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.arithmetic import combined, mean, variadic
from tvm_ops.onnx.operators.dense import mixed_channels
from tvm_ops.onnx.operators.formulas import calculated
from tvm_ops.onnx.operators.padding import padded
from tvm_ops.onnx.operators.ranges import computed_sizes
from tvm_ops.onnx.operators.reshaping import five_runs, merged_shape, reduced_shape, reshaped
from tvm_ops.onnx.operators.size_arithmetic import known
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import CHANNELS, Integers, Tensor, Value, axes_of, volume_shape
from tvm_ops.problem.sizes import is_open

Kind = Literal["sum", "avg", "max", "min", "prod"]
_STACKED: dict[str, Any] = {
    "sum": functools.partial(variadic, "Add"), "avg": mean, "max": functools.partial(variadic, "Max"),
}  # fmt: skip
# A formula of each element, the kind of reduction, and a formula of its result.
_REDUCTIONS = {
    "ReduceSum": ("", "sum", ""),
    "ReduceMean": ("", "avg", ""),
    "ReduceMax": ("", "max", ""),
    "ReduceMin": ("", "min", ""),
    "ReduceProd": ("", "prod", ""),
    "ReduceL1": ("x0 abs", "sum", ""),
    "ReduceL2": ("x0 x0 mul", "sum", "x0 sqrt"),
    "ReduceLogSum": ("", "sum", "x0 log"),
    "ReduceSumSquare": ("x0 x0 mul", "sum", ""),
}
_WORDS = {"sum": "add", "avg": "add", "max": "max", "min": "min", "prod": "mul"}
_FEW_CHANNELS = 1024  # so many are summed fastest by a convolution, which vectorises across positions


def reduced(kind: Kind, builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    """With its axes kept. A sum of whole numbers is exact, and a mean is that sum over the count."""
    axes = [axis for axis in axes if x.shape[axis] != 1]
    if not axes:
        return x
    floats = builder.dtype_of(x) == "float32"
    if floats and kind == "min":
        return calculated(builder, "x0 neg", reduced("max", builder, calculated(builder, "x0 neg", x), axes))
    if kind in _STACKED and x in builder.stacks and axes == [builder.stacks[x][0]]:
        return builder.tensor(_STACKED[kind](builder, *builder.stacks[x][1]))
    try:
        own, along = on_five_axes(builder, x, axes)
    except Unsupported:  # they alternate with too many that are kept, as in pooling by a reshape
        part: Kind = "sum" if kind == "avg" else kind
        y = functools.reduce(lambda y, axis: reduced(part, builder, y, [axis]), axes, x)
        return _over_count(builder, y, x, axes) if kind == "avg" else y
    if kind == "prod" or not floats:
        y = _accumulated(kind, builder, own, along)
    else:
        y = _largest(builder, own, along) if kind == "max" else _summed(kind, builder, own, along)
    return replace(y, shape=reduced_shape(x.shape, axes))


def on_five_axes(builder: Builder, x: Tensor, axes: list[int]) -> tuple[Tensor, list[int]]:
    """The same reduction, on the volume's own axes if a reshape has only merged them."""
    volume = builder.shape_of(x.value)
    own, owners = tuple(volume[axis] for axis in x.order), list[int]()
    for axis, size in enumerate(x.shape):
        spans = (count for count in range(6 - len(owners)) if math.prod(own[len(owners) :][:count]) == size)
        if (count := next(spans, None)) is None:
            runs = five_runs(x.shape, [each in axes for each in range(x.ndim)])
            merged = replace(x, shape=merged_shape(x.shape, runs))
            return merged, [place for place, run in enumerate(runs) if run[0] in axes]
        owners += [axis] * count
    return replace(x, shape=own), [
        place for place, axis in enumerate(owners) if axis in axes and own[place] != 1
    ]


def _accumulated(kind: Kind, builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    """In any type, an axis at a time."""
    y, axis_map = x, builder.axis_map(x)
    for axis in axes:
        y = builder.applied_in(axis_map, Accumulation(_WORDS[kind], axis_map[axis]), y)
    return _over_count(builder, y, x, axes) if kind == "avg" else y


def _over_count(builder: Builder, total: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    count = known([math.prod(x.shape[axis] for axis in axes)], ())
    return calculated(builder, "x0 x1 div", total, computed_sizes(builder, count, builder.dtype_of(x)))


def _summed(kind: Kind, builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    axis_map, count = builder.axis_map(x), math.prod(x.shape[axis] for axis in axes)
    along = tuple(sorted(axis_map[axis] for axis in axes))
    if along == (CHANNELS,) and count <= _FEW_CHANNELS:
        y = mixed_channels(builder, x, axes[0], np.ones((1, count), np.float32), "OIDHW")
        return builder.tensor(combined("Div", builder, y, np.array(count if kind == "avg" else 1, "f")))
    if kind == "avg" and along[0] > CHANNELS:
        return _pooled(kind, builder, x, axes)
    return builder.applied_in(axis_map, AxisSum(along, count if kind == "avg" else 1), x)


def _largest(builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    last = axes[-3:]
    if x.ndim == 5 and all(is_open(size) for axis, size in enumerate(x.shape) if axis not in last):
        # No axis is left to be the channels, so the others are merged to make room for one.
        before, after = x.shape[: axes[-1]], x.shape[axes[-1] + 1 :]
        rows = replace(x, shape=(math.prod(before), x.shape[axes[-1]], math.prod(after)))
        y = replace(_largest(builder, rows, [1]), shape=(*before, 1, *after))
    else:
        y = _pooled("max", builder, x, last)
    return reduced("max", builder, y, axes)


def _pooled(kind: Any, builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    """Over at most three axes."""
    axis_map = builder.spatial_axis_map(x, axes)
    kept = volume_shape(reduced_shape(x.shape, axes), axis_map)[2:]
    return builder.applied_in(axis_map, AdaptivePooling(kind, tuple(1 if n == 1 else None for n in kept)), x)


@reads(GlobalAveragePool="avg", GlobalMaxPool="max")
def _global_pool(kind: Any, builder: Builder, x: Value) -> Tensor:
    if x.ndim < 3:
        raise ValueError(f"its input must have a batch, channels and a spatial axis, not {x.ndim} axes")
    return reduced(kind, builder, builder.tensor(x), list(range(2, x.ndim)))


def _log_sum_exp(builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    """The largest is taken out first, if it is finite."""
    builder.shared.add(x.value)
    shift = calculated(builder, "x0 abs inf less x0 0 where", reduced("max", builder, x, axes))
    total = reduced("sum", builder, calculated(builder, "x0 x1 sub exp", x, shift), axes)
    return calculated(builder, "x0 log x1 add", total, shift)


@reads(**_REDUCTIONS, ReduceLogSumExp=None)
def _reduce(
    steps: Any, builder: Builder, x: Value, axes: Integers = None, *,
    keepdims: int = 1, noop_with_empty_axes: int = 0,
) -> Value:  # fmt: skip
    along = sorted(axes_of(axes, x.ndim))
    along = along if along or noop_with_empty_axes else list(range(x.ndim))
    x = builder.tensor(x)
    if steps is None:
        y = _log_sum_exp(builder, x, along)
    else:
        before, kind, after = steps
        y = reduced(kind, builder, calculated(builder, before, x) if before else x, along)
        y = calculated(builder, after, y) if after else y
    return y if keepdims else reshaped(y, reduced_shape(y.shape, along, keepdims))


@reads("LpNormalization")
def _unit_norm(builder: Builder, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    builder.shared.add((x := builder.tensor(x)).value)
    norm = _reduce(_REDUCTIONS[f"ReduceL{p}"], builder, x, [axis])
    return calculated(builder, "x1 x0 x1 div 0 where", x, norm)


@reads("CumSum")
def _cumulative_sum(
    builder: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    (along,) = axes_of(axis, x.ndim)
    x = builder.tensor(x)
    x = padded(builder, x, {along: (-1, 1) if reverse else (1, -1)}) if exclusive else x
    rows = reshaped(x, (math.prod(x.shape[:along]), x.shape[along], math.prod(x.shape[along + 1 :])))
    rows, along = (rows, 1) if not fits_volume(x.shape) else (x, along)
    axis_map = builder.axis_map(rows)
    operator = Accumulation("add", axis_map[along], cumulative=True, reverse=bool(reverse))
    return reshaped(builder.applied_in(axis_map, operator, rows), x.shape)
