"""Arithmetic on known arrays, whose elements may depend on open sizes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from tvm_ops.onnx.building import Builder, check_simple
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.registry import folds
from tvm_ops.onnx.values import Integers, axes_of, constant
from tvm_ops.problem.sizes import Extent, Size, is_open, larger, smaller, surely

_MOST_OPEN_ELEMENTS = 64
# A float with a longer fraction would round where a Ratio does not.
_MOST_DENOMINATOR = 1024


class Ratio(NamedTuple):
    """A float that depends on open sizes. The denominator is positive."""

    numerator: Extent
    denominator: Extent = 1

    @staticmethod
    def of(number: Any) -> "Ratio":
        if not isinstance(number, float):
            return number if isinstance(number, Ratio) else Ratio(number)
        if not math.isfinite(number) or number.as_integer_ratio()[1] > _MOST_DENOMINATOR:
            raise Unsupported(f"an open size and the inexact number {number:g}")
        return Ratio(*number.as_integer_ratio())


def known(items: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(len(items), object)
    for index, item in enumerate(items):  # NumPy would unpack a Ratio
        array[index] = item
    return settled(array.reshape(shape))


def settled(array: Any) -> np.ndarray:
    """With a numeric type if none of its elements is open."""
    if array.dtype != object:
        return array
    if array.size > _MOST_OPEN_ELEMENTS:
        raise Unsupported(f"more than {_MOST_OPEN_ELEMENTS} numbers that depend on open sizes")
    parts = [part for item in array.flat for part in (item if isinstance(item, Ratio) else (item,))]
    check_simple(*parts)
    if any(isinstance(part, int) and abs(part) > 2**63 for part in parts):
        raise ValueError("a size overflows 64 bits")
    if any(map(is_open, parts)):
        return array
    floats = any(isinstance(item, float | Ratio) for item in array.flat)
    numbers = [item[0] / item[1] if isinstance(item, Ratio) else item for item in array.flat]
    return np.array(numbers, np.float32 if floats else np.int64).reshape(array.shape)


def _mapped(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*arrays)
    if spread[0].size > _MOST_OPEN_ELEMENTS:
        raise Unsupported(f"more than {_MOST_OPEN_ELEMENTS} numbers that depend on open sizes")
    return known(list(map(function, *(each.ravel().tolist() for each in spread))), spread[0].shape)


def is_less(builder: Builder, first: Extent, second: Extent) -> Extent:
    """1 or 0."""
    if not is_open(first) and first < 1 and builder.is_positive(second):
        return 1
    if not is_open(second) and second <= 1 and builder.is_positive(first):
        return 0
    return smaller(larger(second - first, 0), 1)


def _floor_of(extent: Extent) -> Extent:
    """No more than it, with each k * (a // k) cancelled against a. So a remainder is seen to be small."""
    for atoms, factor in extent.terms.items() if is_open(extent) else ():
        if len(atoms) == 1 and atoms[0].operator == "quotient":
            dividend, divisor = atoms[0].operands
            if not is_open(divisor) and factor % divisor == 0:
                worst = dividend - (divisor - 1) * (factor > 0)
                extent = extent - Size({atoms: factor}) + factor // divisor * worst
    return extent


def truncated(builder: Builder, dividend: Extent, divisor: Extent) -> Extent:
    """The quotient, rounded towards zero."""
    if surely(divisor, -1):
        dividend, divisor = -dividend, -divisor
    builder.require(1, divisor, "a divisor must be positive")
    if surely(0, _floor_of(dividend)):
        return dividend // divisor
    return (dividend + is_less(builder, dividend, 0) * (divisor - 1)) // divisor


def _on_sizes(builder: Builder, name: str, a: Any, b: Any) -> Any:
    floats = isinstance(a, float | Ratio) or isinstance(b, float | Ratio)
    (a, below_a), (b, below_b) = Ratio.of(a), Ratio.of(b)
    if name == "Div" and floats:
        sign = -1 if surely(b, -1) else 1
        builder.require(1, sign * b, "a divisor must be positive")
        return Ratio(sign * a * below_b, sign * below_a * b)
    if name == "Mul":
        return Ratio(a * b, below_a * below_b) if floats else a * b
    a, b = a * below_b, b * below_a
    if name in _COMPARISONS:
        less, greater = is_less(builder, a, b), is_less(builder, b, a)
        return sum(map(operator.mul, _COMPARISONS[name], (less, 1 - less - greater, greater)))
    if name == "Div":
        return truncated(builder, a, b)
    if name == "Mod":
        builder.require(1, b, "a divisor must be positive")
    if name not in _OPEN:
        raise Unsupported("an open size")
    return Ratio(_OPEN[name](a, b), below_a * below_b) if floats else _OPEN[name](a, b)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise ValueError("it divides an integer by zero")
    return (a - np.fmod(a, b)) // b


# Each one's result when the first is less than, equal to and greater than the second.
_COMPARISONS = {
    "Less": (1, 0, 0), "LessOrEqual": (1, 1, 0), "Equal": (0, 1, 0), "GreaterOrEqual": (0, 1, 1),
    "Greater": (0, 0, 1),
}  # fmt: skip
_OPEN: dict[str, Callable[..., Extent]] = {
    "Add": operator.add, "Sub": operator.sub, "Min": smaller, "Max": larger, "And": smaller, "Or": larger,
    "Mod": lambda a, b: a - a // b * b,
}  # fmt: skip
_BINARY: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Mod": np.mod,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype), "Min": np.minimum, "Max": np.maximum,
    "And": np.logical_and, "Or": np.logical_or, "Less": np.less, "LessOrEqual": np.less_equal,
    "Equal": np.equal, "GreaterOrEqual": np.greater_equal, "Greater": np.greater,
}  # fmt: skip


def _spend_on_broadcast(builder: Builder, *arrays: np.ndarray) -> None:
    builder.spend(math.prod(np.broadcast_shapes(*(each.shape for each in arrays))) * arrays[-1].itemsize)


@folds(**{name: name for name in _BINARY.keys() - {"Mod", "Min", "Max"}})
def binary(name: str, builder: Builder, first: Any, second: Any) -> np.ndarray:
    _spend_on_broadcast(builder, first, second)
    if object in (first.dtype, second.dtype):
        return _mapped(functools.partial(_on_sizes, builder, name), first, second)
    return np.asarray(_BINARY[name](first, second))


@folds("Mod")
def _mod(builder: Builder, a: Any, b: Any, *, fmod: Literal[0, 1] = 0) -> np.ndarray:
    _spend_on_broadcast(builder, a, b)
    return (
        np.fmod(constant(a, "a dividend"), constant(b, "a divisor")) if fmod else binary("Mod", builder, a, b)
    )


# Each one on numbers, and on a Ratio's numerator and denominator.
_UNARY = {
    "Neg": (np.negative, lambda a, below: (-a, below)),
    "Abs": (np.abs, lambda a, below: (larger(a, -a), below)),
    "Floor": (np.floor, lambda a, below: (a // below, 1)),
    "Ceil": (np.ceil, lambda a, below: (-(-a // below), 1)),
    "Not": (np.logical_not, lambda a, below: (1 - a, 1)),
    "Sqrt": (np.sqrt, None),
    "Reciprocal": (np.reciprocal, None),
}


@folds(**_UNARY)
def _unary(functions: Any, builder: Builder, x: Any) -> np.ndarray:
    on_numbers, on_ratio = functions
    if x.dtype != object:
        builder.spend(x.nbytes)
        return on_numbers(x)
    if not on_ratio:
        raise Unsupported("an open size")

    def on_item(item: Any) -> Any:
        result = Ratio(*on_ratio(*Ratio.of(item)))
        return result if isinstance(item, float | Ratio) else result.numerator

    return _mapped(on_item, x)


@folds("Where")
def _where(builder: Builder, condition: Any, x: Any, y: Any) -> np.ndarray:
    _spend_on_broadcast(builder, condition, x, y)
    if condition.dtype != object:
        return settled(np.where(condition, x, y))
    return binary("Add", builder, y, binary("Mul", builder, condition, binary("Sub", builder, x, y)))


@folds("ReduceProd")
def _product(
    builder: Builder,
    x: Any,
    axes: Integers = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: Literal[0] = 0,
) -> np.ndarray:
    along = tuple(axes_of(axes, x.ndim))
    if x.dtype != object:
        return np.prod(x, along or None, x.dtype, keepdims=bool(keepdims))
    if x.ndim != 1:
        raise Unsupported("open sizes on several axes")
    items = (x[index : index + 1] for index in range(x.size))
    return functools.reduce(functools.partial(binary, "Mul", builder), items).reshape([1] * bool(keepdims))


def cast(builder: Builder, x: np.ndarray, dtype: str) -> np.ndarray:
    if x.dtype == object:
        if dtype == "bool":
            return binary("Sub", builder, np.array(1), binary("Equal", builder, x, np.array(0)))
        if dtype not in ("float32", "float64", "int32", "int64"):
            raise Unsupported(f"an open size in {dtype}")
        return _mapped(Ratio.of if "float" in dtype else lambda item: truncated(builder, *Ratio.of(item)), x)
    if x.dtype == dtype:
        return x
    builder.spend(x.size * np.dtype(dtype).itemsize)
    return builder.widened(x) if (x.dtype, dtype) == (np.float16, "float32") else x.astype(dtype)
