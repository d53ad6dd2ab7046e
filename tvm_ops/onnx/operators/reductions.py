"""Reductions over whole axes."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.graph.conversion import ArgMax
from tvm_ops.graph.pooling import AdaptivePooling
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import combined, mean, variadic
from tvm_ops.onnx.operators.dense import mixed_channels
from tvm_ops.onnx.operators.formulas import calculated, parsed
from tvm_ops.onnx.operators.reshaping import five_runs, merged_shape, reshaped
from tvm_ops.onnx.operators.size_arithmetic import Ratio, known
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import CHANNELS, Tensor, Value, axes_of, axis_of, integers
from tvm_ops.problem.sizes import is_open

_STACKED: dict[str, Any] = {"avg": mean, "max": functools.partial(variadic, "Max")}


def _pooled(kind: Any, builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    """The mean or the maximum, with its axes kept."""
    axes = [axis for axis in axes if x.shape[axis] != 1]
    if not axes:
        return x
    if x in builder.stacks and axes == [builder.stacks[x][0]]:
        return builder.tensor(_STACKED[kind](builder, *builder.stacks[x][1]))
    y = _pooled_volume(kind, builder, *_on_five_axes(builder, x, axes))
    return replace(y, shape=tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _on_five_axes(builder: Builder, x: Tensor, axes: list[int]) -> tuple[Tensor, list[int]]:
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


def _pooled_volume(kind: Any, builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    frame = builder.own_frame(x) or ()
    if kind == "avg" and (across := [axis for axis in axes if frame[axis : axis + 1] == (CHANNELS,)]):
        count = x.shape[across[0]]
        builder.spend(4 * count)
        x = _pooled(kind, builder, x, [axis for axis in axes if axis not in across])
        return mixed_channels(builder, x, across[0], np.full((1, count), 1 / count, np.float32), "OIDHW")
    last = axes[-3:]
    if x.ndim == 5 and all(is_open(size) for axis, size in enumerate(x.shape) if axis not in last):
        # No axis is left to be the channels, so the others are merged to make room for one.
        before, after = x.shape[: axes[-1]], x.shape[axes[-1] + 1 :]
        rows = replace(x, shape=(math.prod(before), x.shape[axes[-1]], math.prod(after)))
        y = replace(_pooled_volume(kind, builder, rows, [1]), shape=(*before, 1, *after))
        return _pooled(kind, builder, y, axes)
    frame = builder.spatial_frame(x, last)
    size = tuple(1 if axis in [frame[each] for each in last] else None for axis in (2, 3, 4))
    whole = builder.shape_of(volume := builder.volume(x, frame))[2:]
    operator = AdaptivePooling(
        kind, tuple(1 if cells == 1 else out for cells, out in zip(whole, size, strict=True))
    )
    shape = tuple(1 if axis in last else cells for axis, cells in enumerate(x.shape))
    return _pooled(kind, builder, Tensor.framed(builder.add(operator, volume), shape, frame), axes)


def _global_pool(kind: str, builder: Builder, x: Value) -> Tensor:
    if x.ndim < 3:
        raise ValueError(f"its input must have a batch, channels and a spatial axis, not {x.ndim} axes")
    return _pooled(kind, builder, builder.tensor(x), list(range(2, x.ndim)))


def _sum(builder: Builder, x: Tensor, axes: list[int]) -> Value:
    if x in builder.stacks and axes == [builder.stacks[x][0]]:
        return variadic("Add", builder, *builder.stacks[x][1])
    count = known([Ratio(math.prod(x.shape[axis] for axis in axes))], ())
    return combined("Mul", builder, _pooled("avg", builder, x, axes), count)


def _norm(builder: Builder, x: Tensor, axes: list[int]) -> Value:
    return calculated(
        builder, parsed("x0 sqrt"), _sum(builder, calculated(builder, parsed("x0 x0 mul"), x), axes)
    )


def _minimum(builder: Builder, x: Tensor, axes: list[int]) -> Value:
    negated = functools.partial(calculated, builder, parsed("x0 neg"))
    return negated(_pooled("max", builder, negated(x), axes))


def _without(y: Value, axes: list[int]) -> Value:
    return reshaped(y, [size for axis, size in enumerate(y.shape) if axis not in axes])


def _reduce(
    function: Any, builder: Builder, x: Value, axes_: Value | None = None, *,
    axes: list[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0,
) -> Value:  # fmt: skip
    along = sorted(axes_of(integers((axes or []) if axes_ is None else axes_, "a list of axes"), x.ndim))
    along = along if along or noop_with_empty_axes else list(range(x.ndim))
    y = function(builder, builder.tensor(x), along)
    return y if keepdims else _without(y, along)


for _name, _kind in {"GlobalAveragePool": "avg", "GlobalMaxPool": "max"}.items():
    reads(_name)(functools.partial(_global_pool, _kind))
for _name, _function in {
    "ReduceMean": functools.partial(_pooled, "avg"), "ReduceMax": functools.partial(_pooled, "max"),
    "ReduceMin": _minimum, "ReduceSum": _sum, "ReduceL2": _norm,
}.items():  # fmt: skip
    reads(_name)(functools.partial(_reduce, _function))


@reads("ArgMax")
def _argmax(
    builder: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    x = builder.along_channels(x, axis := axis_of(axis, x.ndim))
    value = builder.add(ArgMax(bool(select_last_index)), x.value, dtype="int64")
    y = replace(x, value=value, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return y if keepdims else _without(y, [axis])
