"""Ranges, and the other numbers that kernels work out from open sizes."""

import math
from typing import Any

import numpy as np

from tvm_ops.graph.sequences import Progression
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.joining import joined
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import Ratio, binary, cast, known
from tvm_ops.onnx.registry import folds
from tvm_ops.onnx.values import Extents, Value, is_constant
from tvm_ops.problem.arguments import MAX_ELEMENTS
from tvm_ops.problem.sizes import Extent, ceil_div, is_open


def arange(builder: Builder, count: Extent, start: Extent = 0, step: Extent = 1) -> Value:
    """In int64."""
    if not any(map(is_open, (count, start, step))):
        builder.spend(8 * (count := max(count, 0)))
        return np.asarray(start + step * np.arange(count))
    for end in (start, step, start + step * count):
        builder.require(-MAX_ELEMENTS, end, "a number would be too far below zero")
        builder.require(end, MAX_ELEMENTS, "a number would be too large")
    return builder.result(builder.add(Progression(count, start, step), dtype="int64"), (4,))


def places(builder: Builder, shape: Extents, axis: int) -> Value:
    """Each cell's place along one axis. It broadcasts to that shape."""
    return reshaped(arange(builder, shape[axis]), (shape[axis], *[1] * (len(shape) - 1 - axis)))


def computed_sizes(builder: Builder, sizes: np.ndarray, dtype: str) -> Value:
    """Numbers that may depend on open sizes, as an operand of kernels."""

    def computed(number: Any) -> Value:
        if isinstance(number, float):
            return np.array([number], dtype)
        above, below = (converted(builder, arange(builder, 1, each), dtype) for each in Ratio.of(number))
        if is_constant(above) and is_constant(below):
            return binary("Div", builder, above, below)
        return above if is_constant(below) and below == 1 else calculated(builder, "x0 x1 div", above, below)

    if is_constant(sizes):
        return cast(builder, sizes, dtype)
    return reshaped(joined(builder, *map(computed, sizes.ravel().tolist()), axis=0), sizes.shape)


@folds("Range")
def _range(builder: Builder, start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Value:
    first, last, step = (each.item() for each in (start, limit, delta))
    if all(map(is_constant, (start, limit, delta))):
        count = math.ceil((last - first) / step) if isinstance(step, float) else -((first - last) // step)
        return np.asarray(arange(builder, count) * step + first).astype(start.dtype)  # type: ignore[operator]
    dtype = builder.types[0]
    span = Ratio.of(binary("Sub", builder, limit, start).item())
    count = ceil_div(*Ratio.of(binary("Div", builder, known([span], ()), delta).item()))
    if "int" in dtype:
        return converted(builder, arange(builder, count, first, step), dtype)
    terms = (computed_sizes(builder, each, dtype) for each in (delta, start))
    return calculated(builder, f"x0 {dtype} x1 mul x2 add", arange(builder, count), *terms)
