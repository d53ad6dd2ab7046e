"""Functions of one tensor, element by element."""

import math
from dataclasses import replace

from tvm_ops.graph.pointwise import Activate, Prelu
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.arithmetic import per_channel
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value
from tvm_ops.problem.fusion import Activation


def _activated(builder: Builder, x: Value, kind: str, alpha: float = 0.0) -> Tensor:
    if not math.isfinite(alpha):
        raise ValueError(f"alpha must be finite, not {alpha}")
    x = builder.tensor(x)
    return replace(x, value=builder.add(Activate(Activation(kind, alpha)), x.value))


@reads("Relu")
def _relu(builder: Builder, x: Value) -> Tensor:
    return _activated(builder, x, "relu")


@reads("LeakyRelu")
def _leaky_relu(builder: Builder, x: Value, *, alpha: float = 0.01) -> Tensor:
    return _activated(builder, x, "leaky_relu", alpha)


@reads("PRelu")
def _prelu(builder: Builder, x: Value, slope: Value) -> Tensor:
    x = builder.tensor(x)
    slopes = per_channel(builder, x, slope)
    if slopes is None:
        raise Unsupported("slopes that do not go by channel")
    return replace(x, value=builder.add(Prelu(), x.value, builder.vector(slopes, "slopes")))
