"""Softmax, layer normalisation and ArgMax.

Their kernels hold all of a position's channels in cache. An axis that is too long for that, or open, is
reduced in passes of its own.
"""

import math
from dataclasses import replace

import numpy as np

from tvm_ops.graph.across_channels import ChannelArgMax, ChannelNorm, ChannelSoftmax
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import combined, per_channel
from tvm_ops.onnx.operators.formulas import calculated
from tvm_ops.onnx.operators.ranges import places
from tvm_ops.onnx.operators.reductions import on_five_axes, reduced
from tvm_ops.onnx.operators.reshaping import reduced_shape, reshaped
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, axis_of
from tvm_ops.problem.across_channels import MOST_CHANNELS
from tvm_ops.problem.base import INTEGERS
from tvm_ops.problem.sizes import MAX_EXTENT, is_open


def fits_kernel(x: Value, axes: list[int]) -> bool:
    count = math.prod(x.shape[axis] for axis in axes)
    return not is_open(count) and count <= MOST_CHANNELS


def as_rows(builder: Builder, x: Value, axes: list[int]) -> Tensor:
    """With those neighbouring axes as its channels."""
    first, end = axes[0], axes[-1] + 1
    merged = reshaped(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    return builder.along_channels(merged, first)


def _shared(builder: Builder, x: Tensor) -> Tensor:
    """Several passes read it, so its formula is not to be repeated in one of them."""
    builder.shared.add(x.value)
    return x


def _long_softmax(log: bool, builder: Builder, x: Tensor, axes: list[int]) -> Tensor:
    x, axes = on_five_axes(builder, _shared(builder, x), axes)
    largest = reduced("max", builder, x, axes)
    powers = _shared(builder, calculated(builder, "x0 x1 sub exp", x, largest))
    total = reduced("sum", builder, powers, axes)
    if log:
        return calculated(builder, "x0 x1 sub x2 log sub", x, largest, total)
    return calculated(builder, "x0 x1 div", powers, total)


@reads(Softmax=False, LogSoftmax=True)
def _softmax(log: bool, builder: Builder, x: Value, *, axis: int | None = None) -> Tensor:
    if builder.opset < 13:
        axes = list(range(axis_of(1 if axis is None else axis, x.ndim), x.ndim))
    else:
        axes = [axis_of(-1 if axis is None else axis, x.ndim)]
    if not fits_kernel(x, axes) or builder.dtype_of(x) == "float64":
        return replace(_long_softmax(log, builder, builder.tensor(x), axes), shape=x.shape)
    return replace(builder.applied(ChannelSoftmax(log), as_rows(builder, x, axes)), shape=x.shape)


def _over_root_mean_square(builder: Builder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    squares = reduced("avg", builder, calculated(builder, "x0 x0 mul", _shared(builder, x)), axes)
    return calculated(builder, f"x0 x1 {epsilon} add sqrt div", x, squares)


def _long_layer_norm(builder: Builder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    x, axes = on_five_axes(builder, _shared(builder, x), axes)
    centred = calculated(builder, "x0 x1 sub", x, reduced("avg", builder, x, axes))
    return _over_root_mean_square(builder, centred, axes, epsilon)


def _normalised_axes(x: Value, axis: int, epsilon: float) -> list[int]:
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and at least 0, not {epsilon}")
    return list(range(axis_of(axis, x.ndim), x.ndim))


@reads("RMSNormalization")
def _rms_norm(
    builder: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = _over_root_mean_square(builder, builder.tensor(x), _normalised_axes(x, axis, epsilon), epsilon)
    return combined("Mul", builder, y, scale)


@reads("LayerNormalization")
def _layer_norm(
    builder: Builder, x: Value, scale: Value, bias: Value | None = None, *,
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> Value:  # fmt: skip
    axes = _normalised_axes(x, axis, epsilon)
    bias = np.zeros((), np.float32) if bias is None else bias
    if fits_kernel(x, axes):
        rows = as_rows(builder, x, axes)
        gamma, beta = (
            per_channel(builder, rows, each) if rows.shape == x.shape else None for each in (scale, bias)
        )
        if gamma is not None and beta is not None:
            vectors = builder.vector(gamma, "a scale"), builder.vector(beta, "a bias")
            return builder.applied(ChannelNorm(epsilon), rows, *vectors)
        y = builder.applied(ChannelNorm(epsilon), rows, None, None)
    else:
        y = _long_layer_norm(builder, builder.tensor(x), axes, epsilon)
    return combined("Add", builder, combined("Mul", builder, replace(y, shape=x.shape), scale), bias)


def _long_argmax(builder: Builder, x: Tensor, axis: int, last: bool) -> Value:
    """The best rank among the cells that hold the maximum, which is NaN if any cell is."""
    ranks = places(builder, x.shape, axis)
    largest = reduced("max", builder, _shared(builder, x), [axis])
    holds = "x0 x1 equal 1 x0 x0 equal sub max"
    ranked = calculated(builder, f"{holds} x2 {-1 if last else MAX_EXTENT} where", x, largest, ranks)
    return reduced("max" if last else "min", builder, ranked, [axis])


@reads(ArgMax=False, ArgMin=True)
def _argmax(
    least: bool, builder: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis, last, dtype = axis_of(axis, x.ndim), bool(select_last_index), builder.dtype_of(x)
    if least:
        x = calculated(builder, "-1 x0 sub" if dtype in INTEGERS else "x0 neg", x)
    y: Value
    if fits_kernel(x, [axis]) and dtype == "float32":
        y = builder.applied(ChannelArgMax(last), builder.along_channels(x, axis), dtype="int64")
    else:
        y = _long_argmax(builder, builder.tensor(x), axis, last)
    return reshaped(y, reduced_shape(x.shape, [axis], keepdims))
