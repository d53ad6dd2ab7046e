"""Softmax and layer normalisation."""

import functools
import math
from dataclasses import replace

import numpy as np

from tvm_ops.graph.across_channels import ChannelNorm, ChannelSoftmax
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import combined, per_channel
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, axis_of


def _rows(builder: Builder, x: Value, axis: int) -> Tensor:
    """With all axes from that one on as its channels."""
    return builder.along_channels(reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), axis)


def _softmax(log: bool, builder: Builder, x: Value, *, axis: int | None = None) -> Tensor:
    if builder.opset < 13:
        rows = _rows(builder, x, axis_of(1 if axis is None else axis, x.ndim))
    else:
        rows = builder.along_channels(x, axis_of(-1 if axis is None else axis, x.ndim))
    return replace(rows, value=builder.add(ChannelSoftmax(log), rows.value), shape=x.shape)


reads("Softmax")(functools.partial(_softmax, False))
reads("LogSoftmax")(functools.partial(_softmax, True))


@reads("LayerNormalization")
def _layer_norm(
    builder: Builder, x: Value, scale: Value, bias: Value | None = None, *,
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> Value:  # fmt: skip
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and at least 0, not {epsilon}")
    axis, bias = axis_of(axis, x.ndim), np.zeros((), np.float32) if bias is None else bias
    rows = _rows(builder, x, axis)
    gamma, beta = (
        per_channel(builder, rows, each) if rows.shape == x.shape else None for each in (scale, bias)
    )
    if gamma is not None and beta is not None:
        vectors = builder.vector(gamma, "a scale"), builder.vector(beta, "a bias")
        return replace(rows, value=builder.add(ChannelNorm(epsilon), rows.value, *vectors))
    y = replace(rows, value=builder.add(ChannelNorm(epsilon), rows.value, None, None), shape=x.shape)
    return combined("Add", builder, combined("Mul", builder, y, scale), bias)
