"""Operators that pick cells."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.size_arithmetic import is_less, settled
from tvm_ops.onnx.registry import folds
from tvm_ops.onnx.values import Value, axes_of, axis_of, constant, extents, integers
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, larger, smaller

Run = tuple[Extent, int, Extent]  # the first cell, the step and the count


def picked(builder: Builder, x: Any, runs: Mapping[int, Run]) -> Value:
    """Along the axes that `runs` names."""
    if any(is_open(part) for run in runs.values() for part in run):
        raise Unsupported("a constant and open bounds")
    for axis, (start, step, count) in runs.items():
        x = x[(slice(None),) * axis + (slice(start, None, step),)][
            (slice(None),) * axis + (slice(max(count, 0)),)
        ]
    return settled(x)


def _clamped(builder: Builder, index: Extent, size: Extent, least: int, most: Extent) -> Extent:
    return smaller(larger(index + is_less(builder, index, 0) * size, least), most)


@folds("Slice")
def _slice(
    builder: Builder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = extents(starts, "a start"), extents(ends, "an end")
    along = axes_of(list(range(len(firsts))) if axes is None else integers(axes, "a list of axes"), x.ndim)
    strides = [1] * len(firsts) if steps is None else integers(steps, "a step")
    if not len(firsts) == len(lasts) == len(along) == len(strides) or 0 in strides:
        raise ValueError("starts, ends, axes and steps must be equally long, and no step may be 0")
    runs = {}
    for axis, first, last, step in zip(along, firsts, lasts, strides, strict=True):
        size, back = x.shape[axis], int(step < 0)
        start, end = (
            _clamped(builder, first, size, 0, size - back),
            _clamped(builder, last, size, -back, size - back),
        )
        runs[axis] = (start, step, ceil_div(start - end if back else end - start, abs(step)))
    return picked(builder, x, runs)


@folds("Split")
def _split(
    builder: Builder, x: Value, sizes: Value | None = None, *,
    axis: int = 0, num_outputs: int | None = None, split: list[int] | None = None,
) -> list[Value]:  # fmt: skip
    axis, count, given = axis_of(axis, x.ndim), builder.results, split if sizes is None else sizes
    whole, share = x.shape[axis], ceil_div(x.shape[axis], count)
    lengths = (
        [share] * (count - 1) + [whole - share * (count - 1)] if given is None else extents(given, "a split")
    )
    if len(lengths) != count or num_outputs not in (None, count):
        raise ValueError(f"it has {count} outputs, but splits into {num_outputs or len(lengths)}")
    builder.require(sum(lengths), whole, "the parts do not add up to the axis", equal=True)
    for length in lengths:
        builder.require(0, length, "a part would be negative")
    starts = itertools.accumulate(lengths, initial=0)
    return [
        picked(builder, x, {axis: (start, 1, length)}) for start, length in zip(starts, lengths, strict=False)
    ]


@folds("Gather")
def _gather_known(builder: Builder, x: np.ndarray, indices: Value, *, axis: int = 0) -> np.ndarray:
    axis, indices = axis_of(axis, x.ndim), constant(indices, "an index")
    builder.spend(x.nbytes // max(x.shape[axis], 1) * indices.size)
    taken = x.take(indices.ravel(), axis)
    return settled(taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])))
