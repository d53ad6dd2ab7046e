"""A formula's sines, arctangent and remainders of floats.

All are worked out in float64, so a float32 keeps its digits through any likely number of periods.
"""

import math
from collections.abc import Callable

from tvm import tirx

from tvm_ops.kernels.stages.elementary import Shared, expanded
from tvm_ops.kernels.stages.markers import Expr, dtype_of

_TERMS = 11  # of either series


@expanded
def _sine_of_half_turns(shared: Shared, x: Expr) -> Expr:
    whole = shared(tirx.nearbyint(x))
    rest, half = shared((x - whole) * shared.number(math.pi)), shared(whole * shared.number(0.5))
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(_TERMS)]
    sign = tirx.Select(tirx.EQ(tirx.floor(half), half), shared.number(1), shared.number(-1))
    return sign * rest * shared.series(shared(rest * rest), terms)


@expanded
def _atan(shared: Shared, x: Expr) -> Expr:
    """The angle is halved three times, which leaves a short series."""
    one, far = shared.number(1), shared.number(1e100)
    x = shared(tirx.Select(far < x, far, tirx.Select(x < shared.number(-1e100), shared.number(-1e100), x)))
    for _ in range(3):
        x = shared(x / (one + tirx.sqrt(one + x * x)))
    return x * shared.series(shared(x * x), [8 * (-1) ** n / (2 * n + 1) for n in range(_TERMS)])


@expanded
def _fmod(shared: Shared, a: Expr, b: Expr) -> Expr:
    """The quotient may be rounded up to a whole number, and leave too little."""
    zero, size, period = shared.number(0), shared(tirx.abs(a)), shared(tirx.abs(b))
    times = shared(tirx.floor(size / period))
    rest = shared(size - times * period)
    rest = shared(tirx.Select(rest < zero, rest + period, rest))
    return tirx.Select(size < period, a, tirx.Select(a < zero, zero - rest, rest))


@expanded
def _with_sign_of(shared: Shared, rest: Expr, b: Expr) -> Expr:
    zero = shared.number(0)
    opposed = tirx.Or(tirx.And(rest < zero, zero < b), tirx.And(zero < rest, b < zero))
    return tirx.Select(opposed, rest + b, rest)


_HALF_TURNS = tirx.const(1 / math.pi, "float64")
PERIODIC: dict[str, Callable[..., Expr]] = {
    "sin": lambda x: _sine_of_half_turns(x * _HALF_TURNS),
    "cos": lambda x: _sine_of_half_turns(x * _HALF_TURNS + 0.5),
    "atan": _atan,
    "fmod": _fmod,
    "mod": lambda a, b: _with_sign_of(_fmod(a, b), b),
}


def periodic(operator: str, *operands: Expr) -> Expr:
    return PERIODIC[operator](*(x.astype("float64") for x in operands)).astype(dtype_of(operands[0]))
