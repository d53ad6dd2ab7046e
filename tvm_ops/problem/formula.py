"""Arithmetic on one cell of each of several arrays, as a value that can be hashed and stored.

A formula is its words in postfix order: ("x0", "2.0", "mul") doubles the first input.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tvm_ops.problem.base import INTEGERS, ITEM_BYTES
from tvm_ops.problem.fusion import Activation

Formula = tuple[str, ...]
T = TypeVar("T")

CURVES = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")  # the activations that take no parameter
SLOPES = tuple(f"{curve}_slope" for curve in CURVES)  # their derivatives
# "less" and "equal" give 0 or 1, and "where" takes its second operand unless the first is 0.
# "min" and "max" keep NaN, "round" goes to even, and "leaky_relu" and "elu" take their alpha second.
# "float16" rounds to that type. The remainder of "fmod" has the dividend's sign, and that of "mod" the
# divisor's.
CASTS = ("float32", "float64", *INTEGERS)  # the words that change a value's type
_ON_BITS = ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
# Integers wrap round, and their quotient drops its fraction. Dividing by zero, or shifting by all, gives 0.
_ON_INTEGERS = {
    "neg", "abs", "relu", "add", "sub", "mul", "div", "fmod", "mod", "min", "max", "less", "equal", "where",
    *_ON_BITS, *CASTS,
}  # fmt: skip
ARITIES = {
    **dict.fromkeys(("neg", "abs", "sqrt", "exp", "log", "erf", "softplus", "floor", "ceil", "round"), 1),
    **dict.fromkeys(("float16", "sin", "cos", "atan", "relu", *CURVES, *SLOPES, *CASTS), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "min", "max", "less", "equal"), 2),
    **dict.fromkeys(("leaky_relu", "elu", "fmod", "mod", *_ON_BITS), 2),
    "where": 3,
}
MOST_WORDS, MOST_INPUTS = 64, 8  # of one kernel
_INPUT = re.compile(r"x(\d+)")


def source(number: int) -> Formula:
    """The input at that place."""
    return (f"x{number}",)


def constant(value: float) -> Formula:
    return (repr(float(value)),)


def applied(operator: str, *operands: Formula) -> Formula:
    if ARITIES.get(operator) != len(operands):
        raise ValueError(f"there is no operator {operator!r:.40} of {len(operands)} operands")
    return (*(word for operand in operands for word in operand), operator)


def activated(x: Formula, activation: Activation | None) -> Formula:
    if activation is None:
        return x
    return applied(activation.kind, *(x, constant(activation.alpha))[: ARITIES[activation.kind]])


def activation_gradient(grad_y: Formula, x: Formula, activation: Activation) -> Formula:
    """From the activation's argument. At zero and at NaN it follows PyTorch."""
    if activation.kind in CURVES:
        return applied("mul", grad_y, applied(f"{activation.kind}_slope", x))
    zero = constant(0)
    positive, below = applied("less", zero, x), applied("mul", grad_y, constant(activation.alpha))
    if activation.kind == "leaky_relu":
        return applied("where", positive, grad_y, below)
    below = zero if activation.kind == "relu" else applied("mul", below, applied("exp", x))
    return applied("where", applied("equal", applied("min", x, zero), x), below, grad_y)


def folded(
    formula: Formula, inputs: Sequence[T], number: Callable[[float], T], operate: Callable[..., T]
) -> T:
    """Its value, by operate(operator, *operands). Raises ValueError if it is not well formed."""
    stack: list[T] = []
    for word in formula:
        if count := ARITIES.get(word):
            if len(stack) < count:
                raise ValueError(f"{word} lacks an operand")
            stack[-count:] = [operate(word, *stack[-count:])]
        elif found := _INPUT.fullmatch(word):
            if int(found[1]) >= len(inputs):
                raise ValueError(f"there is no input {word:.40}")
            stack.append(inputs[int(found[1])])
        else:
            stack.append(number(float(word)))
    if len(stack) != 1:
        raise ValueError(f"a formula has one value, not {len(stack)}")
    return stack[0]


def typed(
    formula: Formula, inputs: Sequence[tuple[T, str]], number: Callable[[float, str], T],
    operate: Callable[..., T], plain: str = "float32",
) -> tuple[T, str]:  # fmt: skip
    """As `folded`, with types: by number(value, type) and operate(operator, the result's type, *operands).

    An operator's operands have one type, apart from a condition, and a number takes theirs. So does its
    result, unless it is a cast's or a comparison's. Comparisons, and numbers on their own, are `plain`.
    """

    def settled(operand: tuple[Any, str], dtype: str) -> T:
        return operand[0] if operand[1] else number(_held_by(dtype, operand[0]), dtype)  # type: ignore[no-any-return]

    def step(operator: str, *operands: tuple[Any, str]) -> tuple[Any, str]:
        conditions = [settled(operands[0], plain)] if operator == "where" else []
        own = operands[len(conditions) :]
        dtype, *others = sorted({each for _, each in own if each}) or [
            operator if operator in CASTS else plain
        ]
        if others:
            raise ValueError(f"it cannot mix the types {dtype} and {others[0]}")
        if operator not in _ON_INTEGERS if dtype in INTEGERS else operator in _ON_BITS:
            raise ValueError(f"{operator} is not defined on {dtype}")
        values = [*conditions, *(settled(each, dtype) for each in own)]
        if operator == dtype:
            return values[0], dtype
        result = operator if operator in CASTS else plain if operator in ("less", "equal") else dtype
        return operate(operator, result, *values), result

    values: Sequence[tuple[Any, str]] = inputs
    last = folded(formula, values, lambda value: (value, ""), step)
    return settled(last, plain), last[1] or plain


def _held_by(dtype: str, value: float) -> float:
    if dtype not in INTEGERS:
        return value
    count = 256 ** ITEM_BYTES[dtype]
    least = 0 if dtype.startswith("u") else -count // 2
    return (int(value) - least) % count + least if math.isfinite(value) else 0  # type: ignore[no-any-return]


def result_type(formula: Formula, dtypes: Sequence[str]) -> str:
    """From those of its inputs. Raises ValueError if they do not fit it."""
    return typed(formula, [(None, each) for each in dtypes], lambda *_: None, lambda *_: None)[1]


def substituted(formula: Formula, inputs: Sequence[Formula]) -> Formula:
    """With a formula in the place of each input, which is how a chain becomes one pass."""
    return folded(formula, inputs, constant, applied)
