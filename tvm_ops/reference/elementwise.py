"""Activations and elementwise formulas by their definitions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvm_ops.problem.base import INTEGERS
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import ARITIES, CASTS, typed
from tvm_ops.problem.fusion import Activation
from tvm_ops.reference.base import Arrays, definition

_erf, _erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_tanh_slope(x: np.ndarray) -> np.ndarray:
    root = math.sqrt(2 / math.pi)
    tanh = np.tanh(root * (x + 0.044715 * x**3))
    return np.asarray((1 + tanh) / 2 + x / 2 * (1 - tanh**2) * root * (1 + 3 * 0.044715 * x**2))


_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "erf": _erf,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "less": np.less, "equal": np.equal,
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.float_power,
    "min": np.minimum, "max": np.maximum, "where": np.where,
    "float16": lambda x: x.astype(np.float32).astype(np.float16),
    "sin": np.sin, "cos": np.cos, "atan": np.arctan, "fmod": np.fmod, "mod": np.mod,
    "bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "bitwise_xor": np.bitwise_xor,
    "left_shift": np.left_shift, "right_shift": np.right_shift,
    "softplus": lambda x: np.logaddexp(x, 0),
    "relu": lambda x: np.where(x < 0, 0, x),
    "leaky_relu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "gelu_slope": lambda x: (1 + _erf(x / math.sqrt(2))) / 2 + x * np.exp(-x * x / 2) / math.sqrt(math.tau),
    "gelu_tanh_slope": _gelu_tanh_slope,
    "silu_slope": lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)),
    "sigmoid_slope": lambda x: _sigmoid(x) * _sigmoid(-x),
    "tanh_slope": lambda x: np.cosh(x) ** -2,
}  # fmt: skip


def _operated(operator: str, dtype: str, *operands: np.ndarray) -> np.ndarray:
    return np.asarray(_OPERATORS[operator](*operands), np.float64)


def _in_type(operator: str, dtype: str, *operands: np.ndarray) -> np.ndarray:
    """Rounded as a step of a formula that wraps, since a cast may follow."""
    if operator in CASTS:
        return _wrapped(operands[0], dtype) if dtype in INTEGERS else operands[0].astype(dtype)
    if operator == "div" and dtype in INTEGERS:
        return np.asarray((operands[0] - np.fmod(*operands)) // operands[1])
    wide = (x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands)
    return np.asarray(_OPERATORS[operator](*wide)).astype(dtype)


@np.errstate(all="ignore")
def activated(x: np.ndarray, activation: Activation | None) -> np.ndarray:
    if activation is None:
        return x
    return _OPERATORS[activation.kind](*(x, activation.alpha)[: ARITIES[activation.kind]])


def _wrapped(y: np.ndarray, dtype: str) -> np.ndarray:
    if "int" not in y.dtype.name:
        wide = np.iinfo(np.int64 if dtype in ("int64", "uint32", "uint64") else np.int32)
        y = np.where((y >= 2.0**63) & (y < 2.0**64), y - 2.0**64, y) if dtype == "uint64" else y
        y = np.where(np.abs(y) < -float(wide.min), y, wide.min).astype(wide.dtype)
    return y.astype(dtype)


@definition
def _elementwise(problem: Elementwise, inputs: Arrays) -> tuple[np.ndarray, ...]:
    dtypes = problem.read_dtypes if problem.wraps else ["float64"] * len(inputs)
    values = [(x.astype(dtype), dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
    rules: Any = (_in_type, "float32") if problem.wraps else (_operated, "float64")
    y, _ = typed(problem.formula, values, np.asarray, *rules)
    if problem.wraps and problem.out_dtype in INTEGERS:
        y = _wrapped(y, problem.out_dtype)
    elif "int" in problem.out_dtype:
        limits = np.iinfo(problem.out_dtype)
        y = np.rint(y).clip(limits.min, limits.max).astype(problem.out_dtype)
    return (np.broadcast_to(y, problem.y.shape),)
