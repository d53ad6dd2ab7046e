"""Layer normalisation as opsets before 17, and models that do without PyTorch's own, spell it out."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.graph.across_channels import ChannelNorm
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.across_channels import as_rows, fits_kernel
from tvm_ops.onnx.operators.arithmetic import per_channel
from tvm_ops.onnx.patterns import beside_number, inputs_of, number_in, reduced_by, same
from tvm_ops.onnx.registry import completes
from tvm_ops.onnx.values import Tensor, Value

_FEWEST_CHANNELS = 2


def _centred(builder: Builder, value: Value) -> tuple[Any, list[int]]:
    """The x of x - mean(x), or None, and the mean's axes."""
    x, mean = inputs_of(builder, value, "Sub")
    averaged, axes = reduced_by(builder, mean, "ReduceMean")
    return (x, axes) if same(x, averaged) else (None, [])


def _squared(builder: Builder, value: Value) -> Any:
    base, exponent = inputs_of(builder, value, "Pow")
    first, second = inputs_of(builder, value, "Mul")
    return base if number_in(exponent, base) == 2 else first if same(first, second) else None


@completes("Div")
def _standardised(builder: Builder, centred: Value, deviation: Value) -> Tensor | None:
    x, axes = _centred(builder, centred)
    variance, epsilon = beside_number(*inputs_of(builder, inputs_of(builder, deviation, "Sqrt")[0], "Add"))
    squares, squared_axes = reduced_by(builder, variance, "ReduceMean")
    again, centred_axes = _centred(builder, _squared(builder, squares))
    if not (axes and same(x, again) and axes == squared_axes == centred_axes and 0 <= epsilon < math.inf):
        return None
    # Over a volume's cells, a transposition would cost more than the passes that it saves.
    is_row = len(axes) == 1 and fits_kernel(x, axes) and x.shape[axes[0]] >= _FEWEST_CHANNELS
    if not is_row or builder.dtype_of(x.value) != "float32":
        return None
    return builder.applied(ChannelNorm(epsilon), as_rows(builder, x, axes), None, None)


@completes(Mul=1, Add=2)
def _with_vector(place: int, builder: Builder, first: Value, second: Value) -> Tensor | None:
    """The scale or the bias that a normalisation lacks, which is its input at that place."""
    x, other = (first, second) if isinstance(first, Tensor) else (second, first)
    node = builder.sole_producer(x, ChannelNorm)
    if not isinstance(x, Tensor) or not node or any(each is not None for each in node.inputs[place:]):
        return None
    if (vector := per_channel(builder, x, other)) is None or not np.isfinite(vector).all():
        return None
    inputs = list(node.inputs)
    inputs[place] = builder.vector(vector, "a vector")
    return replace(x, value=builder.rebuild(x.value, *inputs))
