"""Operators that only rename the axes of a tensor."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tvm_ops.onnx.building import Builder, fits_volume, identity_loops
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.tensors import MAX_RANK
from tvm_ops.onnx.values import (
    Extents,
    Integers,
    Tensor,
    Value,
    axes_of,
    axis_of,
    channels_at,
    extents,
    integers,
    volume_shape,
)
from tvm_ops.problem.sizes import Extent, exact_quotient, is_open


def reshaped(x: Value, shape: Extents | list[Extent]) -> Value:
    if isinstance(x, Tensor):
        return replace(x, shape=tuple(shape))
    if any(map(is_open, shape)):
        raise Unsupported("a constant in a shape that depends on open sizes")
    return x.reshape(shape)


def reduced_shape(shape: Extents, axes: list[int], keepdims: int = 1) -> Extents:
    return tuple(
        1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes
    )


def five_runs(shape: Extents, roles: Sequence[object]) -> list[list[int]]:
    """At most five runs of axes that can stand for them all. Only neighbours with one role are merged."""
    runs = [[axis] for axis, size in enumerate(shape) if size != 1]
    while not fits_volume(merged_shape(shape, runs)):
        alike = (at for at in range(len(runs) - 1) if roles[runs[at][0]] == roles[runs[at + 1][0]])
        if (at := next(alike, None)) is None:
            raise Unsupported(f"{len(runs)} axes that cannot be merged into five, with one of them fixed")
        runs[at : at + 2] = [runs[at] + runs[at + 1]]
    return runs


def merged_shape(shape: Extents, runs: list[list[int]]) -> Extents:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _remaining(sizes: Extents, taken: Extent) -> Extent:
    """The product of `sizes` over `taken`, cancelled where it can be."""
    opened, fixed = list(filter(is_open, sizes)), math.prod(each for each in sizes if not is_open(each))
    for kept in itertools.product((True, False), repeat=len(opened)):
        cancelled = math.prod(each for each, keep in zip(opened, kept, strict=True) if not keep)
        factor = round(float(taken) / max(float(cancelled), 1e-9))
        if factor > 0 and cancelled * factor == taken:
            return math.prod(itertools.compress(opened, kept), start=fixed) // factor
    exact = exact_quotient(math.prod(sizes), taken)  # such as a batch that was folded in
    return math.prod(sizes) // taken if exact is None else exact


@reads("Reshape")
def _reshape(builder: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = extents(shape, "a shape")
    if len(sizes) > MAX_RANK:
        raise Unsupported(f"more than {MAX_RANK} axes")
    if not allowzero:
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"shape {sizes!s:.80} copies an axis that a tensor of {x.ndim} lacks")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if not isinstance(x, Tensor):
        return reshaped(x, sizes)
    if sizes.count(-1) > 1:
        raise ValueError("its shape has -1 twice")
    given, volume = [size for size in sizes if size != -1], builder.shape_of(x.value)
    for size in given:
        builder.require(1, size, "an axis would be empty")
    if -1 in sizes:
        sizes[sizes.index(-1)] = _remaining(volume, math.prod(given))
    builder.require(math.prod(volume), math.prod(sizes), "the shapes differ in their elements", equal=True)
    return reshaped(x, sizes)


@reads("Flatten")
def _flatten(builder: Builder, x: Value, *, axis: int = 1) -> Value:
    split = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return reshaped(x, (math.prod(x.shape[:split]), math.prod(x.shape[split:])))


@reads("Squeeze")
def _squeeze(builder: Builder, x: Value, axes: Integers = None) -> Value:
    if axes is None:
        if any(map(is_open, x.shape)):
            raise Unsupported("no axes, on open sizes")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = axes_of(axes, x.ndim)
    for axis in dropped:
        builder.require(x.shape[axis], 1, f"axis {axis} must have size 1", equal=True)
    return reshaped(x, reduced_shape(x.shape, dropped, keepdims=False))


@reads("Unsqueeze")
def _unsqueeze(builder: Builder, x: Value, axes: Integers = None) -> Value:
    given, sizes = integers([] if axes is None else axes, "a list of axes"), list(x.shape)
    for axis in sorted(axes_of(given, x.ndim + len(given))):
        sizes.insert(axis, 1)
    return reshaped(x, sizes)


@reads("Transpose")
def transposed(builder: Builder, x: Value, *, perm: list[int] | None = None) -> Value:
    order = list(range(x.ndim))[::-1] if perm is None else perm
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"perm {order!s:.80} is no order of {x.ndim} axes")
    if not isinstance(x, Tensor):
        builder.spend(x.nbytes)
        return x.transpose(order)
    if not fits_volume(x.shape):
        return builder.strided_copy(x, [identity_loops(x.shape)[axis] for axis in order])
    axis_map = builder.own_axis_map(x)
    if axis_map is None:  # a copy is due, so put the channels where the next operator is likely to want them
        axis_map = channels_at((*builder.axes_of_channels(x), order[min(1, x.ndim - 1)])[0], x.ndim)
        axis_map = builder.axis_map(x) if is_open(volume_shape(x.shape, axis_map)[1]) else axis_map
    return builder.result(builder.volume(x, axis_map), tuple(axis_map[axis] for axis in order))
