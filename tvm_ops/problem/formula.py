"""Arithmetic on one cell of each of several arrays, as a value that can be hashed and stored.

A formula is its words in postfix order: ("x0", "2.0", "mul") doubles the first input.
"""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from tvm_ops.problem.fusion import Activation

Formula = tuple[str, ...]
T = TypeVar("T")

CURVES = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")  # the activations that take no parameter
SLOPES = tuple(f"{curve}_slope" for curve in CURVES)  # their derivatives
# "less" and "equal" give 0 or 1, and "where" takes its second operand unless the first is 0.
# "min" and "max" keep NaN, "round" goes to even, and "leaky_relu" and "elu" take their alpha second.
# "float16" rounds to that type.
ARITIES = {
    **dict.fromkeys(("neg", "abs", "sqrt", "exp", "log", "erf", "softplus", "floor", "ceil", "round"), 1),
    **dict.fromkeys(("float16", "relu", *CURVES, *SLOPES), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "min", "max", "less", "equal"), 2),
    **dict.fromkeys(("leaky_relu", "elu"), 2),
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


def substituted(formula: Formula, inputs: Sequence[Formula]) -> Formula:
    """With a formula in the place of each input, which is how a chain becomes one pass."""
    return folded(formula, inputs, constant, applied)
