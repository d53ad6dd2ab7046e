"""Activations."""

import math
from typing import Literal

from tvm_ops.graph.pointwise import Activate, Calculate, Prelu
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import per_channel
from tvm_ops.onnx.operators.formulas import calculated
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value
from tvm_ops.problem import formula
from tvm_ops.problem.fusion import Activation

_FUNCTIONS = {
    "Softplus": "x0 softplus",
    "Softsign": "x0 x0 abs 1 add div",
    "Mish": "x0 x0 softplus tanh mul",
    "HardSwish": "x0 x0 6 div 0.5 add 1 min 0 max mul",
}


def _activated(kind: str, builder: Builder, x: Value, alpha: float = 0.0) -> Tensor:
    if not math.isfinite(alpha):
        raise ValueError(f"alpha must be finite, not {alpha}")
    x, activation = builder.tensor(x), Activation(kind, alpha)
    if builder.sole_producer(x, Calculate) or builder.dtype_of(x) != "float32":
        return calculated(builder, " ".join(formula.activated(formula.source(0), activation)), x)
    return builder.applied(Activate(activation), x)


@reads(Relu="relu", Sigmoid="sigmoid", Tanh="tanh")
def _plain(kind: str, builder: Builder, x: Value) -> Tensor:
    return _activated(kind, builder, x)


@reads(**_FUNCTIONS)
def _function(text: str, builder: Builder, x: Value) -> Tensor:
    return calculated(builder, text, x)


@reads("LeakyRelu")
def _leaky_relu(builder: Builder, x: Value, *, alpha: float = 0.01) -> Tensor:
    return _activated("leaky_relu", builder, x, alpha)


@reads("Elu")
def _elu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Tensor:
    return _activated("elu", builder, x, alpha)


@reads("Gelu")
def _gelu(builder: Builder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return _activated("gelu" if approximate == "none" else "gelu_tanh", builder, x)


@reads("Selu")
def _selu(builder: Builder, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return calculated(builder, f"x0 {alpha} elu {gamma} mul", x)


@reads("Celu")
def _celu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Tensor:
    return calculated(builder, f"x0 {alpha} div 1 elu {alpha} mul", x)


@reads("Swish")
def _swish(builder: Builder, x: Value, *, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return _activated("silu", builder, x)
    return calculated(builder, f"x0 x0 {alpha} mul sigmoid mul", x)


@reads("ThresholdedRelu")
def _thresholded_relu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Tensor:
    return calculated(builder, f"{alpha} x0 less x0 0 where", x)


@reads("HardSigmoid")
def _hard_sigmoid(builder: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return calculated(builder, f"x0 {alpha} mul {beta} add 1 min 0 max", x)


@reads("PRelu")
def _prelu(builder: Builder, x: Value, slope: Value) -> Tensor:
    x = builder.tensor(x)
    slopes = per_channel(builder, x, slope)
    if slopes is None:
        return calculated(builder, "x0 0 less x0 x1 mul x0 where", x, slope)
    if (slopes == slopes[0]).all():  # which a convolution can apply as it stores
        return _activated("leaky_relu", builder, x, float(slopes[0]))
    return builder.applied(Prelu(), x, builder.vector(slopes, "slopes"))
