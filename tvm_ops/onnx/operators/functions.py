"""Functions of each element, comparisons and logic."""

from typing import Literal

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.formulas import calculated
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value

_WORDS = ("Abs", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Round", "Sin", "Sqrt")
_COSH = "x0 exp x0 neg exp add 0.5 mul"
# A truth is kept as the float 0 or 1.
_OF_ONE = {
    **{name: f"x0 {name.lower()}" for name in _WORDS},
    "Reciprocal": "1 x0 div",
    "Sign": "x0 0 less -1 0 x0 less 1 x0 where where",
    "Tan": "x0 sin x0 cos div",
    "Asin": "x0 1 x0 sub 1 x0 add mul sqrt div atan",
    "Acos": "1 x0 sub 1 x0 add div sqrt atan 2 mul",
    "Cosh": _COSH,
    "Sinh": f"x0 tanh {_COSH} mul",
    "IsNaN": "1 x0 x0 equal sub",
    "Not": "1 x0 sub",
    "BitwiseNot": "x0 -1 bitwise_xor",
}
_OF_TWO = {
    "Less": "x0 x1 less", "Greater": "x1 x0 less", "Equal": "x0 x1 equal",
    "LessOrEqual": "x0 x1 less x0 x1 equal add", "GreaterOrEqual": "x1 x0 less x0 x1 equal add",
    "And": "x0 x1 min", "Or": "x0 x1 max", "Xor": "x0 x1 sub abs",
    **{f"Bitwise{name}": f"x0 x1 bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}  # fmt: skip


@reads(**_OF_ONE)
def _of_one(text: str, builder: Builder, x: Value) -> Tensor:
    return calculated(builder, text, x)


@reads(**_OF_TWO)
def _of_two(text: str, builder: Builder, first: Value, second: Value) -> Tensor:
    return calculated(builder, text, first, second)


@reads("IsInf")
def _is_infinite(builder: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    low, high = "-inf" if detect_negative else "nan", "inf" if detect_positive else "nan"
    return calculated(builder, f"x0 {low} equal x0 {high} equal add", x)


@reads("BitShift")
def _shift(builder: Builder, x: Value, by: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return calculated(builder, f"x0 x1 {direction.lower()}_shift", x, by)


@reads("Where")
def where(builder: Builder, condition: Value, x: Value, y: Value) -> Tensor:
    return calculated(builder, "x0 x1 x2 where", condition, x, y)


@reads("Clip")
def _clip(builder: Builder, x: Value, least: Value | None = None, most: Value | None = None) -> Tensor:
    bounds = {word: bound for word, bound in (("max", least), ("min", most)) if bound is not None}
    steps = "".join(f" x{number} {word}" for number, word in enumerate(bounds, 1))
    return calculated(builder, f"x0{steps}", x, *bounds.values())
