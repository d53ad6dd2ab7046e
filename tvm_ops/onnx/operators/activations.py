"""Functions of one tensor, element by element."""

import functools
import math
from dataclasses import replace
from typing import Literal

import numpy as np

from tvm_ops.graph.pointwise import Activate, Calculate, Prelu
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import per_channel
from tvm_ops.onnx.operators.formulas import calculated, parsed
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value
from tvm_ops.problem import formula
from tvm_ops.problem.fusion import Activation


def _activated(builder: Builder, x: Value, kind: str, alpha: float = 0.0) -> Tensor:
    if not math.isfinite(alpha):
        raise ValueError(f"alpha must be finite, not {alpha}")
    x, activation = builder.tensor(x), Activation(kind, alpha)
    if builder.maker(x, Calculate):
        return calculated(builder, formula.activated(formula.source(0), activation), x)
    return replace(x, value=builder.add(Activate(activation), x.value))


def _plain(kind: str, builder: Builder, x: Value) -> Tensor:
    return _activated(builder, x, kind)


def _function(text: str, builder: Builder, x: Value) -> Tensor:
    return calculated(builder, parsed(text), x)


for _name in ("Relu", "Sigmoid", "Tanh"):
    reads(_name)(functools.partial(_plain, _name.lower()))
for _name in ("Abs", "Ceil", "Erf", "Exp", "Floor", "Log", "Neg", "Round", "Softplus", "Sqrt"):
    reads(_name)(functools.partial(_function, f"x0 {_name.lower()}"))
reads("Reciprocal")(functools.partial(_function, "1 x0 div"))
reads("Not")(functools.partial(_function, "1 x0 sub"))
reads("Softsign")(functools.partial(_function, "x0 x0 abs 1 add div"))
reads("Mish")(functools.partial(_function, "x0 x0 softplus tanh mul"))
reads("HardSwish")(functools.partial(_function, "x0 x0 6 div 0.5 add 1 min 0 max mul"))


@reads("LeakyRelu")
def _leaky_relu(builder: Builder, x: Value, *, alpha: float = 0.01) -> Tensor:
    return _activated(builder, x, "leaky_relu", alpha)


@reads("Elu")
def _elu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Tensor:
    return _activated(builder, x, "elu", alpha)


@reads("Gelu")
def _gelu(builder: Builder, x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return _activated(builder, x, "gelu" if approximate == "none" else "gelu_tanh")


@reads("Selu")
def _selu(builder: Builder, x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return calculated(builder, parsed("x0 alpha elu gamma mul", alpha=alpha, gamma=gamma), x)


@reads("Celu")
def _celu(builder: Builder, x: Value, *, alpha: float = 1.0) -> Tensor:
    return calculated(builder, parsed("x0 alpha div 1 elu alpha mul", alpha=alpha), x)


@reads("Swish")
def _swish(builder: Builder, x: Value, *, alpha: float = 1.0) -> Tensor:
    if alpha == 1:
        return _activated(builder, x, "silu")
    return calculated(builder, parsed("x0 x0 alpha mul sigmoid mul", alpha=alpha), x)


@reads("HardSigmoid")
def _hard_sigmoid(builder: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return calculated(builder, parsed("x0 alpha mul beta add 1 min 0 max", alpha=alpha, beta=beta), x)


@reads("Clip")
def _clip(builder: Builder, x: Value, least: Value | None = None, most: Value | None = None) -> Tensor:
    low = np.array(-np.inf, np.float32) if least is None else least
    high = np.array(np.inf, np.float32) if most is None else most
    return calculated(builder, parsed("x0 x1 max x2 min"), x, low, high)


@reads("PRelu")
def _prelu(builder: Builder, x: Value, slope: Value) -> Tensor:
    x = builder.tensor(x)
    slopes = per_channel(builder, x, slope)
    if slopes is None:
        return calculated(builder, parsed("x0 0 less x0 x1 mul x0 where"), x, slope)
    if (slopes == slopes[0]).all():  # which a convolution can apply as it stores
        return _activated(builder, x, "leaky_relu", float(slopes[0]))
    return replace(x, value=builder.add(Prelu(), x.value, builder.vector(slopes, "slopes")))
