"""A formula's operators on integers, and its casts.

Each is written out only after vectorising, since the simplifier takes integers never to wrap round.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tvm_ops.kernels.stages.elementary import Shared, expanded
from tvm_ops.kernels.stages.markers import Expr, dtype_of
from tvm_ops.problem.base import INTEGERS, ITEM_BYTES


def _opaque(x: Expr) -> Expr:
    """The same integer or truth, of which TVM knows nothing."""
    return tirx.call_llvm_pure_intrin(dtype_of(x), "llvm.umax", x, x)


def _select(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    """TVM aborts as it draws conclusions from a comparison of unsigned scalars."""
    return tirx.Select(_opaque(test), then, otherwise)


def _wrapping(shared: Shared, node: Any, a: Expr, b: Expr) -> Expr:
    """TVM tells LLVM that nothing overflows, which holds in twice the bits. LLVM narrows them again."""
    wide = f"int{16 * ITEM_BYTES[shared.real]}{shared.suffix}"
    signed = shared.real.removeprefix("u") + shared.suffix
    a, b = (tirx.Cast(wide, tirx.Cast(signed, each)) for each in (a, b))
    return tirx.Cast(shared.real + shared.suffix, node(a, b))


def _neg(shared: Shared, x: Expr) -> Expr:
    return _wrapping(shared, tirx.Sub, shared.number(0), x)


def _is_negative(shared: Shared, x: Expr) -> Expr:
    return tirx.LT(x, shared.number(0))


def _divided(shared: Shared, a: Expr, b: Expr) -> Expr:
    """x86 traps on a divisor of zero, and on the least integer over -1."""
    zero, one, is_signed = shared.number(0), shared.number(1), not shared.real.startswith("u")
    negates = tirx.EQ(b, shared.number(-1 if is_signed else 0))
    divisor = _select(tirx.Or(tirx.EQ(b, zero), negates), one, b)
    return _select(tirx.EQ(b, zero), zero, _select(negates, _neg(shared, a), tirx.Div(a, divisor)))


def _fmod(shared: Shared, a: Expr, b: Expr) -> Expr:
    rest = _wrapping(shared, tirx.Sub, a, _wrapping(shared, tirx.Mul, _divided(shared, a, b), b))
    return _select(tirx.EQ(b, shared.number(0)), b, rest)


def _mod(shared: Shared, a: Expr, b: Expr) -> Expr:
    rest = _fmod(shared, a, b)
    opposed = tirx.And(tirx.NE(rest, shared.number(0)), _is_negative(shared, rest ^ b))
    return _select(opposed, _wrapping(shared, tirx.Add, rest, b), rest)


def _shifted(shared: Shared, left: bool, x: Expr, by: Expr) -> Expr:
    bits, zero = 8 * ITEM_BYTES[shared.real], shared.number(0)
    within = by & shared.number(bits - 1)
    beyond = zero if left else x >> shared.number(bits - 1) >> shared.number(1)
    return _select(tirx.EQ(within, by), x << within if left else x >> within, beyond)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "neg": _neg,
    "abs": lambda shared, x: _select(_is_negative(shared, x), _neg(shared, x), x),
    "relu": lambda shared, x: tirx.Max(x, shared.number(0)),
    "add": lambda shared, a, b: _wrapping(shared, tirx.Add, a, b),
    "sub": lambda shared, a, b: _wrapping(shared, tirx.Sub, a, b),
    "mul": lambda shared, a, b: _wrapping(shared, tirx.Mul, a, b),
    "div": _divided,
    "fmod": _fmod,
    "mod": _mod,
    "min": lambda _, a, b: tirx.Min(a, b),
    "max": lambda _, a, b: tirx.Max(a, b),
    "less": lambda shared, a, b: _select(tirx.LT(a, b), shared.number(1), shared.number(0)),
    "equal": lambda shared, a, b: _select(tirx.EQ(a, b), shared.number(1), shared.number(0)),
    "bitwise_and": lambda _, a, b: a & b,
    "bitwise_or": lambda _, a, b: a | b,
    "bitwise_xor": lambda _, a, b: a ^ b,
    "left_shift": lambda shared, x, by: _shifted(shared, True, x, by),
    "right_shift": lambda shared, x, by: _shifted(shared, False, x, by),
}
_MARKERS = {name: expanded(formula, f"{__name__}.{name}") for name, formula in _FORMULAS.items()}


def on_integers(operator: str, *operands: Expr) -> Expr:
    return _MARKERS[operator](*operands)


@expanded
def selected(shared: Shared, otherwise: Expr, then: Expr, test: Expr) -> Expr:
    """The test may be of another type."""
    return _select(tirx.EQ(test, Shared(test).number(0)), otherwise, then)


@expanded
def _as_type_of(shared: Shared, _: Expr, x: Expr) -> Expr:
    own = Shared(x)
    if shared.real in INTEGERS and own.real not in INTEGERS:
        bits = 64 if shared.real in ("int64", "uint32", "uint64") else 32
        bound = 2.0 ** (bits - 1)
        if shared.real == "uint64":  # its upper half has the bits of negative numbers
            upper = tirx.And(own.number(bound) <= x, x < own.number(2 * bound))
            x = shared(_select(upper, x - own.number(2 * bound), x))
        x = _select(tirx.abs(x) < own.number(bound), x, own.number(-bound))
        x = tirx.Cast(f"int{bits}{shared.suffix}", x)
    return tirx.Cast(shared.real + shared.suffix, x)


def cast(value: Expr, dtype: str) -> Expr:
    """By the rule of `Elementwise.wraps`."""
    return value if dtype_of(value) == dtype else _as_type_of(tirx.const(0, dtype), value)


@expanded
def _hidden(_: Shared, x: Expr) -> Expr:
    return _opaque(x)


def literal(value: float, dtype: str) -> Expr:
    """An integer is hidden from TVM, which fails to fold a cast that wraps."""
    if dtype not in INTEGERS:
        return tirx.const(value, dtype)
    return cast(_hidden(tirx.const(value - 2**64 * (value >= 2**63), "int64")), dtype)
