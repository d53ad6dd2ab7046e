"""Operators that make known arrays, or pass a value on."""

import math

import numpy as np

from tvm_ops.onnx.building import Builder, held_as
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.nodes import Branch
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.size_arithmetic import cast, known
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.tensors import dtype_of
from tvm_ops.onnx.values import Tensor, Value, scalar


@folds("Constant")
def _constant(
    builder: Builder, *, value: np.ndarray | None = None, value_float: float | None = None,
    value_floats: list[float] | None = None, value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> np.ndarray:  # fmt: skip
    forms = zip((value, value_float, value_floats, value_int, value_ints), (None, *"ffqq"), strict=True)
    arrays = [np.asarray(given, dtype) for given, dtype in forms if given is not None]
    if len(arrays) != 1:
        raise ValueError(f"it must have one value, not {len(arrays)}")
    return arrays[0]


@reads("Shape")
def _shape(builder: Builder, x: Value, *, start: int = 0, end: int | None = None) -> np.ndarray:
    sizes = list(x.shape[start:end])
    return known(sizes, (len(sizes),))


@reads("Size")
def _size(builder: Builder, x: Value) -> np.ndarray:
    return known([math.prod(x.shape)], ())


@folds("If")
def _if(builder: Builder, condition: Value, *, then_branch: Branch, else_branch: Branch) -> Branch:
    """PyTorch squeezes an axis this way if it has lost track of its size."""
    return then_branch if scalar(condition, "a condition") else else_branch


@reads("Identity")
def _identity(builder: Builder, x: Value) -> Value:
    return x


@reads("Dropout")
def _dropout(
    builder: Builder, x: Value, ratio_: Value | None = None, training_mode: Value | None = None, *,
    ratio: float = 0.5, seed: int = 0,
) -> Value:  # fmt: skip
    if training_mode is not None and scalar(training_mode, "a training_mode"):
        raise Unsupported("training_mode")
    return x


def _as_type(builder: Builder, x: Value, dtype: str) -> Value:
    if not isinstance(x, Tensor):
        return cast(builder, x, dtype)
    given = builder.types[0]
    if dtype == given:
        return x
    if dtype == "bool":
        return calculated(builder, "1 x0 0 equal sub", x)
    x = converted(builder, x, held_as(dtype))
    rounds = dtype == "float16" and given != "bool" and not builder.feeds_layers
    return calculated(builder, "x0 float16", x) if rounds else x


@reads("Cast")
def _cast(builder: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _as_type(builder, x, dtype_of(to))


@reads("CastLike")
def _cast_like(
    builder: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _as_type(builder, x, builder.types[1])
