"""Operators that make known arrays, or pass a value on."""

import math
from typing import Any

import numpy as np

from tvm_ops.graph.conversion import ArgMax
from tvm_ops.onnx.building import FLOATS, INTEGERS, Builder
from tvm_ops.onnx.document import Branch
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.formulas import calculated, converted, parsed
from tvm_ops.onnx.operators.size_arithmetic import Ratio, cast, known
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.tensors import dtype_of
from tvm_ops.onnx.values import CHANNELS, Tensor, Value, constant, scalar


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


@folds("Range")
def _range(builder: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> np.ndarray:
    first, last, step = (scalar(each, "a bound or step") for each in (start, limit, delta))
    count = max(math.ceil((last - first) / step), 0)
    builder.spend(8 * count)
    return (first + step * np.arange(count)).astype(constant(start, "a bound").dtype)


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
    node, held = builder.graph.nodes[x.value], builder.dtype_of(x.value)
    if held == dtype or (held == "float32" and dtype in FLOATS):
        return x
    if dtype in (*FLOATS, "bool"):
        text = "1 x0 0 equal sub" if dtype == "bool" else "x0"
        return (
            calculated(builder, parsed(text), x)
            if held == "float32"
            else converted(builder, text, x, "float32")
        )
    if dtype in INTEGERS and held == "float32":
        return converted(builder, "x0 0 less x0 ceil x0 floor where", x, dtype)
    # A kernel saturates where ONNX wraps around.
    labels = builder.shape_of(node.inputs[0])[CHANNELS] if isinstance(node.operator, ArgMax) else math.inf
    if dtype not in INTEGERS or not (np.can_cast(held, dtype) or labels <= np.iinfo(dtype).max + 1):
        raise Unsupported(f"the values of an input from {held} to {dtype}")
    return converted(builder, "x0", x, dtype)


@reads("Cast")
def _cast(builder: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _as_type(builder, x, dtype_of(to))


@reads("CastLike")
def _cast_like(builder: Builder, x: Value, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Value:
    if isinstance(like, Tensor):
        return _as_type(builder, x, builder.dtype_of(like.value))
    if like.dtype == object:
        floats = any(isinstance(item, float | Ratio) for item in like.flat)
        return _as_type(builder, x, "float32" if floats else "int64")
    return _as_type(builder, x, like.dtype.name)
