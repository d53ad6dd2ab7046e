"""Elementwise arithmetic, with broadcasting.

Exporters spell a bias, a normalisation's scale and some activations as such nodes. They are put together
again here, so that the graph can fuse them.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import Sum
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import binary
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import CHANNELS, Extents, Frame, Tensor, Value, constant, volume_shape

_UNSCALED = VolumeNorm(1, "given", 0.0)


def broadcast(builder: Builder, shapes: Sequence[Extents]) -> Extents:
    """An open size is taken not to be 1."""
    rank, found = max(map(len, shapes)), []
    for axis in range(rank):
        sizes = [shape[axis - rank] for shape in shapes if len(shape) >= rank - axis]
        found.append(builder.agreed([size for size in sizes if size != 1] or [1], axis))
    return tuple(found)


def aligned(builder: Builder, operands: Sequence[Value]) -> tuple[list[Value], Extents, Frame]:
    """The operands with as many axes as the result, the result's shape, and a frame that suits them."""
    shape = broadcast(builder, [each.shape for each in operands])
    widened = [reshaped(each, (1,) * (len(shape) - each.ndim) + each.shape) for each in operands]
    leader = max(widened, key=lambda each: (isinstance(each, Tensor), -each.shape.count(1)))
    return widened, shape, builder.frame(leader, shape)


def per_channel(builder: Builder, x: Tensor, value: Value) -> np.ndarray | None:
    """A constant as one number for each channel of the volume behind x, if that is how it broadcasts."""
    if isinstance(value, Tensor) or value.dtype.kind != "f" or value.ndim > x.ndim:
        return None
    channels, frame = builder.shape_of(x.value)[CHANNELS], builder.own_frame(x)
    if value.size != 1:
        shape = (1,) * (x.ndim - value.ndim) + value.shape
        if frame is None or volume_shape(shape, frame) != (1, channels, 1, 1, 1):
            return None
    builder.spend(8 * channels)
    return np.broadcast_to(value.ravel().astype(np.float64), channels)


def _scaled(builder: Builder, x: int, scale: np.ndarray, shift: np.ndarray) -> int:
    """x * scale + shift, by channel."""
    if node := builder.maker(x, VolumeNorm):
        gamma, beta = (builder.constants[each] for each in node.inputs[1:3])
        operator, x, given = node.operator, node.inputs[0], node.inputs[3:]
        scale, shift = gamma * scale, beta * scale + shift
        plain = replace(operator, groups=1) == _UNSCALED and not builder.constants[given[0]].any()
        if not plain or (builder.constants[given[1]] != 1).any():
            return builder.add(operator, x, builder.vector(scale, ""), builder.vector(shift, ""), *given)
    if (scale == 1).all():
        if not shift.any():
            return x
        if node := builder.maker(x, Convolution):
            bias = shift + builder.constants.get(node.inputs[2], 0)
            value = builder.add(node.operator, *node.inputs[:2], builder.vector(bias, ""))
            builder.labels[value] = builder.labels[x]
            return value
    vectors = (builder.vector(each, "") for each in (scale, shift, np.zeros(len(scale)), np.ones(len(scale))))
    return builder.add(replace(_UNSCALED, groups=len(scale)), x, *vectors)


def _with_constant(name: str, builder: Builder, first: Value, second: Value) -> Tensor | None:
    x, other = (first, second) if isinstance(first, Tensor) else (second, first)
    assert isinstance(x, Tensor)
    vector = per_channel(builder, x, other)
    if vector is None or (name == "Div" and x is second):
        return None
    one, zero = np.ones(len(vector)), np.zeros(len(vector))
    forms = {"Add": (one, vector), "Sub": (one, -vector) if x is first else (-one, vector)}
    form = (forms | {"Mul": (vector, zero), "Div": (1 / vector, zero)}).get(name)
    # Folding would turn inf * 0 into NaN in the wrong places.
    if form is None or not np.isfinite(np.array(form, np.float32)).all():
        return None
    return replace(x, value=_scaled(builder, x.value, *form))


def combined(name: str, builder: Builder, first: Value, second: Value) -> Value:
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        return binary(name, builder, constant(first, "an operand"), constant(second, "an operand"))
    if found := _with_constant(name, builder, first, second):
        return found
    operands, shape, frame = aligned(builder, (first, second))
    values = [builder.volume(each, frame) for each in operands]
    shapes = [
        volume_shape(
            tuple(1 if own == 1 else size for own, size in zip(each.shape, shape, strict=True)), frame
        )
        for each in operands
    ]
    if name != "Add" or shapes[0] != shapes[1]:
        raise Unsupported("two tensors")
    return Tensor.framed(builder.add(Sum(), *values, shapes=shapes), shape, frame)


def _variadic(name: str, builder: Builder, first: Value, *others: Value) -> Any:
    return functools.reduce(functools.partial(combined, name, builder), others, first)


for _name in ("Add", "Sub", "Mul", "Div"):
    reads(_name)(functools.partial(combined, _name))
reads("Sum")(functools.partial(_variadic, "Add"))
