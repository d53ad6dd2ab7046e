"""Steps back from a value to those that it was made from.

Each takes None, and gives None for what does not match, so a pattern is checked once, at its end.
"""

import math
from typing import Any

import numpy as np

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.values import Tensor, axes_of


def inputs_of(builder: Builder, value: Any, operator: str, count: int = 2) -> tuple[Any, ...]:
    """The first inputs of the node that made it, if that has this operator."""
    origin = builder.origin(value)
    return (*(origin.inputs if origin.operator == operator else ()), *[None] * count)[:count]


def reduced_by(builder: Builder, value: Any, reduction: str) -> tuple[Any, list[int]]:
    """The input of such a node that keeps its axes, and those that it names."""
    operator, inputs, attributes = builder.origin(value)
    if operator != reduction or value.ndim != inputs[0].ndim:
        return None, []
    return inputs[0], sorted(axes_of(attributes.get("axes", (*inputs, None)[1]), value.ndim))


def same(first: Any, second: Any) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first == second


def number_in(value: Any, beside: Any) -> float:
    """A constant of one element that adds no axis to the tensor beside it, or else NaN."""
    known = isinstance(value, np.ndarray) and value.dtype != object and value.size == 1
    fits = known and isinstance(beside, Tensor) and value.ndim <= beside.ndim
    return float(value.item()) if fits else math.nan


def beside_number(first: Any, second: Any) -> tuple[Any, float]:
    """The tensor and the number, in whichever order they come."""
    x, other = (first, second) if isinstance(first, Tensor) else (second, first)
    number = number_in(other, x)
    return (None if math.isnan(number) else x), number
