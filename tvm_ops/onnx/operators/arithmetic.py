"""Elementwise arithmetic on several tensors.

Exporters spell a bias and a normalisation's scale as such nodes. They are put back, for fusion.
"""

import functools
from dataclasses import replace
from typing import Literal

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation, Padding, Resampling
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import Activate, Calculate, Prelu, Sum
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.size_arithmetic import binary
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.values import CHANNELS, Tensor, Value, is_constant, volume_shape, with_rank
from tvm_ops.problem.base import INTEGERS
from tvm_ops.problem.fusion import Activation

_PASSING_ON = (Activate, AdaptivePooling, Padding, Prelu, Resampling, VolumeNorm, WindowPooling)
_SATURATING = (Activate(Activation("sigmoid")), Activate(Activation("tanh")))  # they reach exactly 1
_WHOLE_POWER = f"{1 + 2**-46} mul"  # or one that comes out a last bit short would lose a whole unit
_SAMPLED_WEIGHTS = 256
_MOST_ANCESTORS = 256  # only a deep network has so many, and loading must not take quadratic time


def per_channel(builder: Builder, x: Tensor, value: Value) -> np.ndarray | None:
    """A constant as one number for each channel of the volume behind x, if that is how it broadcasts."""
    if isinstance(value, Tensor) or value.dtype.kind != "f" or value.ndim > x.ndim:
        return None
    channels, axis_map = builder.shape_of(x.value)[CHANNELS], builder.own_axis_map(x)
    shape = with_rank(value.shape, x.ndim)
    if value.size != 1 and (axis_map is None or volume_shape(shape, axis_map) != (1, channels, 1, 1, 1)):
        return None
    builder.spend(8 * channels)
    return np.broadcast_to(value.ravel().astype(np.float64), channels)


def _scaled(builder: Builder, x: int, scale: np.ndarray, shift: np.ndarray) -> int:
    """x * scale + shift, by channel."""
    if node := builder.sole_producer(x, VolumeNorm):
        gamma, beta = builder.constants.get(node.inputs[1], 1), builder.constants[node.inputs[2]]
        vectors = builder.vector(gamma * scale, "a scale"), builder.vector(beta * scale + shift, "a bias")
        return builder.rebuild(x, node.inputs[0], *vectors, *node.inputs[3:])
    if (scale == 1).all() and (node := builder.sole_producer(x, Convolution)):
        bias = shift + builder.constants.get(node.inputs[2], 0)
        return builder.rebuild(x, *node.inputs[:2], builder.vector(bias, "a bias"))
    moments = np.zeros(len(scale)), np.ones(len(scale))
    operands = (builder.vector(each, "a vector") for each in (scale, shift, *moments))
    return builder.add(VolumeNorm(len(scale), "given", 0.0), x, *operands)


def _may_sum_exactly(weight: np.ndarray) -> bool:
    """As a filter that was written by hand may: it has whole numbers, short binary fractions or one size."""
    sizes = np.abs(weight.flat[:_SAMPLED_WEIGHTS].astype(np.float64))
    return len(set(sizes[sizes * 256 % 1 != 0].tolist())) <= 1


def _is_learnt(builder: Builder, value: int) -> bool:
    """Whether it comes from a layer whose own rounding already depends on the order of its sums.

    Nobody can then count on its last bit, as they can on that of an input, a mask or a count.
    """
    seen, waiting = set[int](), [value]
    while waiting and len(seen) < _MOST_ANCESTORS:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        operator, inputs = builder.graph.nodes[value][:2]
        if isinstance(operator, Convolution):
            if inputs[1] not in builder.constants or _may_sum_exactly(builder.constants[inputs[1]]):
                return False
        elif isinstance(operator, Concatenation | Sum):
            waiting += inputs
        elif not isinstance(operator, _PASSING_ON) or operator in _SATURATING:
            return False
        elif not isinstance(operator, VolumeNorm) or operator.statistics == "given":
            waiting.append(inputs[0])
    return True


def _with_constant(name: str, builder: Builder, first: Value, second: Value) -> Tensor | None:
    """As a scale and a shift, unless that would change a rounding that may matter."""
    x, other = (first, second) if isinstance(first, Tensor) else (second, first)
    assert isinstance(x, Tensor)
    vector = per_channel(builder, x, other)
    if vector is None or (name == "Div" and x is second) or builder.sole_producer(x, Calculate):
        return None
    one, zero = np.ones(len(vector)), np.zeros(len(vector))
    forms = {"Add": (one, vector), "Sub": (one, -vector) if x is first else (-one, vector)}
    form = (forms | {"Mul": (vector, zero), "Div": (1 / vector, zero)}).get(name)
    if form is None or not np.isfinite(np.array(form, np.float32)).all():  # or inf * 0 would spread NaN
        return None
    if (form[0] == 1).all() and not form[1].any():
        return x
    if set(other.shape) <= {1} and not builder.sole_producer(x, (VolumeNorm, Convolution)):
        return None
    # A convolution with no bias yet does one such step as it stores, and rounds it as the node would.
    node = builder.sole_producer(x, Convolution)
    exact = node and node.inputs[2] is None and (name != "Div" or (abs(np.frexp(vector)[0]) == 0.5).all())
    return (
        replace(x, value=_scaled(builder, x.value, *form)) if exact or _is_learnt(builder, x.value) else None
    )


def _power(builder: Builder, base: Value, exponent: Value) -> Value:
    """As in ONNX Runtime, integers go through float64 unless they are squared or cubed."""
    dtype = builder.dtype_of(base)
    if dtype not in INTEGERS:
        return calculated(builder, "x0 x1 pow", base, converted(builder, exponent, dtype))
    if is_constant(exponent) and exponent.shape == () and exponent.item() in (2, 3):
        return calculated(builder, "x0" + " x0 mul" * int(exponent.item() - 1), base)
    return calculated(builder, f"x0 float64 x1 float64 pow {_WHOLE_POWER} {dtype}", base, exponent)


@reads(Add="Add", Sub="Sub", Mul="Mul", Div="Div", Pow="Pow")
def combined(name: str, builder: Builder, first: Value, second: Value) -> Value:
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        return binary(name, builder, first, second)
    if name == "Pow":
        return _power(builder, first, second)
    floats = builder.dtype_of(first) == builder.dtype_of(second) == "float32"
    found = floats and _with_constant(name, builder, first, second)
    return found or calculated(builder, f"x0 x1 {name.lower()}", first, second)


@folds(Sum="Add", Min="Min", Max="Max")
@reads(Sum="Add", Min="Min", Max="Max")
def variadic(name: str, builder: Builder, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(combined, name, builder), others, first)


@reads("Mod")
def _mod(builder: Builder, a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return calculated(builder, "x0 x1 fmod" if fmod else "x0 x1 mod", a, b)


@reads("Mean")
def mean(builder: Builder, first: Value, *others: Value) -> Value:
    return combined(
        "Div",
        builder,
        variadic("Add", builder, first, *others),
        np.array(1 + len(others), builder.dtype_of(first)),
    )
