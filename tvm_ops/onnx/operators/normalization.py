"""Batch, instance and group normalisation."""

import math
from typing import Literal

import numpy as np

from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, channels_at, constant, long_axes
from tvm_ops.problem.sizes import is_open


def _grouped(builder: Builder, x: Value, epsilon: float) -> Tensor:
    """On a volume whose runs of channels are axis 1. Exporters reshape to that for group normalisation."""
    if x.ndim < 2 or not 0 <= epsilon < math.inf:
        raise ValueError(
            f"it needs a batch, channels and a finite epsilon >= 0, not {x.ndim} axes and {epsilon}"
        )
    if is_open(x.shape[1]):
        raise Unsupported("a number of channels that depends on the size of an input")
    if isinstance(x, Tensor):
        volume = builder.shape_of(x.value)
        leading = [axis for axis in (0, 1) if volume[axis] != 1]
        in_order = long_axes(x.order, volume)[: len(leading)] == leading
        if in_order and volume[0] == x.shape[0] and volume[1] % x.shape[1] == 0:
            return x
    return builder.laid_out(x, channels_at(1, x.ndim))


def _per_channel(builder: Builder, x: Tensor, count: int, **vectors: Value) -> list[int | None]:
    """From one value for each of `count` runs of the volume's channels.

    A scale of ones is left out, so that fusion sees that the normalisation keeps the order of values.
    """
    found: list[int | None] = []
    for role, vector in vectors.items():
        if (array := constant(vector, f"a {role}")).shape != (count,):
            raise ValueError(f"{role} must hold {count} values, not shape {vector.shape}")
        spread = np.repeat(array, builder.shape_of(x.value)[1] // count)
        found.append(None if role == "scale" and (array == 1).all() else builder.vector(spread, role))
    return found


@reads("BatchNormalization")
def _batch_norm(
    builder: Builder, x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    if builder.opset < 14 and builder.results > 1:
        raise Unsupported("the outputs of training")
    x = _grouped(builder, x, epsilon)
    vectors = _per_channel(builder, x, x.shape[1], scale=scale, bias=bias, mean=mean, variance=variance)
    return builder.applied(VolumeNorm(builder.shape_of(x.value)[1], "given", epsilon), x, *vectors)


@reads("InstanceNormalization")
def _instance_norm(builder: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Tensor:
    x = _grouped(builder, x, epsilon)
    vectors = _per_channel(builder, x, x.shape[1], scale=scale, bias=bias)
    return builder.applied(VolumeNorm(x.shape[1], "item", epsilon), x, *vectors)


@reads("GroupNormalization")
def _group_norm(
    builder: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:  # fmt: skip
    x = _grouped(builder, x, epsilon)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{num_groups} groups do not divide {x.shape[1]} channels")
    count = x.shape[1] if builder.opset >= 21 else num_groups
    vectors = _per_channel(builder, x, count, scale=scale, bias=bias)
    return builder.applied(VolumeNorm(num_groups, "item", epsilon), x, *vectors)
