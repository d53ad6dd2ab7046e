"""Elementwise arithmetic on several tensors.

Exporters spell a bias and a normalisation's scale as such nodes. They are put back, for fusion.
"""

import functools
from dataclasses import replace

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import Calculate
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.formulas import calculated, parsed
from tvm_ops.onnx.operators.size_arithmetic import binary
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import CHANNELS, Tensor, Value, constant, volume_shape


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
    if (scale == 1).all() and not shift.any():
        return x
    if node := builder.maker(x, VolumeNorm):
        gamma, beta = builder.constants.get(node.inputs[1], 1), builder.constants[node.inputs[2]]
        vectors = builder.vector(gamma * scale, "a scale"), builder.vector(beta * scale + shift, "a bias")
        return builder.redo(x, node.inputs[0], *vectors, *node.inputs[3:])
    if (scale == 1).all() and (node := builder.maker(x, Convolution)):
        bias = shift + builder.constants.get(node.inputs[2], 0)
        return builder.redo(x, *node.inputs[:2], builder.vector(bias, "a bias"))
    moments = np.zeros(len(scale)), np.ones(len(scale))
    operands = (builder.vector(each, "a vector") for each in (scale, shift, *moments))
    return builder.add(VolumeNorm(len(scale), "given", 0.0), x, *operands)


def _with_constant(name: str, builder: Builder, first: Value, second: Value) -> Tensor | None:
    x, other = (first, second) if isinstance(first, Tensor) else (second, first)
    assert isinstance(x, Tensor)
    vector = per_channel(builder, x, other)
    if vector is None or (name == "Div" and x is second) or builder.maker(x, Calculate):
        return None
    one, zero = np.ones(len(vector)), np.zeros(len(vector))
    forms = {"Add": (one, vector), "Sub": (one, -vector) if x is first else (-one, vector)}
    form = (forms | {"Mul": (vector, zero), "Div": (1 / vector, zero)}).get(name)
    if form is None or not np.isfinite(np.array(form, np.float32)).all():  # or inf * 0 would spread NaN
        return None
    if set(other.shape) <= {1} and not builder.maker(x, (VolumeNorm, Convolution)):
        return None
    return replace(x, value=_scaled(builder, x.value, *form))


def combined(name: str, builder: Builder, first: Value, second: Value) -> Value:
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        return binary(name, builder, constant(first, "an operand"), constant(second, "an operand"))
    found = _with_constant(name, builder, first, second)
    return found or calculated(builder, parsed(f"x0 x1 {name.lower()}"), first, second)


def variadic(name: str, builder: Builder, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(combined, name, builder), others, first)


def _truths_as_floats(value: Value) -> Value:
    return value.astype("f") if isinstance(value, np.ndarray) and value.dtype == bool else value


def _compared(text: str, builder: Builder, first: Value, second: Value) -> Tensor:
    return calculated(builder, parsed(text), _truths_as_floats(first), _truths_as_floats(second))


for _name in ("Add", "Sub", "Mul", "Div", "Pow"):
    reads(_name)(functools.partial(combined, _name))
for _name, _each in {"Sum": "Add", "Min": "Min", "Max": "Max"}.items():
    reads(_name)(functools.partial(variadic, _each))
# A truth is kept as the float 0 or 1.
for _name, _text in {
    "Less": "x0 x1 less", "Greater": "x1 x0 less", "Equal": "x0 x1 equal",
    "And": "x0 x1 min", "Or": "x0 x1 max",
    "LessOrEqual": "x0 x1 less x0 x1 equal add", "GreaterOrEqual": "x1 x0 less x0 x1 equal add",
}.items():  # fmt: skip
    reads(_name)(functools.partial(_compared, _text))


@reads("Mean")
def mean(builder: Builder, first: Value, *others: Value) -> Value:
    return combined("Div", builder, variadic("Add", builder, first, *others), np.array(1 + len(others), "f"))


@reads("Where")
def _where(builder: Builder, condition: Value, x: Value, y: Value) -> Tensor:
    return calculated(builder, parsed("x0 x1 x2 where"), _truths_as_floats(condition), x, y)
