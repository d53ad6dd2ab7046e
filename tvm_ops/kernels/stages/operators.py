"""The operators of problem/formula.py, for vectors in registers.

Each is written out only after vectorising, so the simplifier never gets to treat it as if NaN did not exist.
"""

import math
from collections.abc import Callable

from tvm import tirx

from tvm_ops.kernels.stages.activations import activated, normal_share
from tvm_ops.kernels.stages.elementary import Shared, exp2, expanded, expm1, log2
from tvm_ops.kernels.stages.markers import Expr
from tvm_ops.problem.formula import CURVES
from tvm_ops.problem.fusion import Activation

_CUBIC, _ROOT = 0.044715, math.sqrt(8 / math.pi)  # "gelu_tanh" is x * logistic(_ROOT * (x + _CUBIC * x^3))


def _exp(shared: Shared, x: Expr) -> Expr:
    return shared.keeping_nan(x, exp2(shared, x * shared.number(1 / math.log(2))))


def _whole_log2(shared: Shared, x: Expr) -> Expr:
    """Also of zero, infinity and what has no logarithm."""
    zero, infinity = shared.number(0), shared.number(math.inf)
    rest = tirx.Select(tirx.EQ(x, zero), shared.number(-math.inf), shared.number(math.nan))
    return tirx.Select(zero < x, tirx.Select(x < infinity, log2(shared, x), infinity), rest)


def _pow(shared: Shared, base: Expr, exponent: Expr) -> Expr:
    """With the special cases of C's pow."""
    zero, one, size = shared.number(0), shared.number(1), shared(tirx.abs(base))
    log = shared(tirx.Select(tirx.EQ(size, one), zero, exponent * _whole_log2(shared, size)))
    result = shared(shared.keeping_nan(exponent, shared.keeping_nan(log, exp2(shared, log))))
    half = shared(exponent * shared.number(0.5))
    whole, even = tirx.EQ(tirx.floor(exponent), exponent), tirx.EQ(tirx.floor(half), half)
    signed = tirx.reinterpret(shared.integer + shared.suffix, base) < shared.number(0, shared.integer)
    odd = tirx.And(signed, tirx.And(whole, tirx.Not(even)))
    undefined = tirx.And(tirx.And(base < zero, shared.number(-math.inf) < base), tirx.Not(whole))
    value = tirx.Select(undefined, shared.number(math.nan), tirx.Select(odd, _neg(shared, result), result))
    return tirx.Select(tirx.Or(tirx.EQ(exponent, zero), tirx.EQ(base, one)), one, value)


def _neg(shared: Shared, x: Expr) -> Expr:
    return x * shared.number(-1)


def _erf(shared: Shared, x: Expr) -> Expr:
    """Near zero by its series, which keeps all the digits."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    share = normal_share(shared, shared(x * shared.number(math.sqrt(2))))
    far = share * shared.number(2) - shared.number(1)
    return tirx.Select(shared.number(0.5) < tirx.abs(x), far, x * shared.series(shared(x * x), terms))


def _decay(shared: Shared, x: Expr) -> Expr:
    """exp(-|x|), which cannot overflow."""
    return shared(_exp(shared, shared(_neg(shared, tirx.abs(x)))))


def _softplus(shared: Shared, x: Expr) -> Expr:
    zero, one, small = shared.number(0), shared.number(1), _decay(shared, x)
    rounded = shared(one + small)
    log1p = log2(shared, rounded) * shared.number(math.log(2)) + (small - (rounded - one)) / rounded
    return tirx.Select(x < zero, zero, x) + log1p


def _logistic_and_slope(shared: Shared, x: Expr) -> tuple[Expr, Expr]:
    small = _decay(shared, x)
    upper = shared(shared.number(1) / (shared.number(1) + small))
    return tirx.Select(x < shared.number(0), small * upper, upper), small * upper * upper


def _silu_slope(shared: Shared, x: Expr) -> Expr:
    logistic, slope = _logistic_and_slope(shared, x)
    return logistic + x * slope


def _gelu_tanh_slope(shared: Shared, x: Expr) -> Expr:
    square = shared(x * x)
    logistic, slope = _logistic_and_slope(shared, shared(x * shared.series(square, [_ROOT, _ROOT * _CUBIC])))
    return logistic + x * slope * shared.series(square, [_ROOT, 3 * _ROOT * _CUBIC])


def _gelu_slope(shared: Shared, x: Expr) -> Expr:
    bell = exp2(shared, x * x * shared.number(-1 / math.log(4)))
    return normal_share(shared, x) + x * bell * shared.number(1 / math.sqrt(2 * math.pi))


def _tanh_slope(shared: Shared, x: Expr) -> Expr:
    return _logistic_and_slope(shared, shared(x + x))[1] * shared.number(4)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "neg": _neg,
    "abs": lambda _, x: tirx.abs(x),
    "sqrt": lambda _, x: tirx.sqrt(x),
    "exp": _exp,
    "log": lambda shared, x: _whole_log2(shared, x) * shared.number(math.log(2)),
    "erf": _erf,
    "softplus": _softplus,
    "floor": lambda _, x: tirx.floor(x),
    "ceil": lambda _, x: tirx.ceil(x),
    "round": lambda _, x: tirx.nearbyint(x),
    "relu": lambda shared, x: tirx.Select(x < shared.number(0), shared.number(0), x),
    "gelu_slope": _gelu_slope,
    "gelu_tanh_slope": _gelu_tanh_slope,
    "silu_slope": _silu_slope,
    "sigmoid_slope": lambda shared, x: _logistic_and_slope(shared, x)[1],
    "tanh_slope": _tanh_slope,
    "add": lambda _, a, b: a + b,
    "sub": lambda _, a, b: a - b,
    "mul": lambda _, a, b: a * b,
    "div": lambda _, a, b: a / b,
    "pow": _pow,
    "min": lambda _, a, b: tirx.Select(tirx.Or(a < b, tirx.isnan(a)), a, b),
    "max": lambda _, a, b: tirx.Select(tirx.Or(b < a, tirx.isnan(a)), a, b),
    "less": lambda shared, a, b: tirx.Select(a < b, shared.number(1), shared.number(0)),
    "equal": lambda shared, a, b: tirx.Select(tirx.EQ(a, b), shared.number(1), shared.number(0)),
    "leaky_relu": lambda shared, x, alpha: tirx.Select(x < shared.number(0), x * alpha, x),
    "elu": lambda shared, x, alpha: tirx.Select(x < shared.number(0), alpha * expm1(shared, x), x),
    "where": lambda shared, test, a, b: tirx.Select(tirx.EQ(test, shared.number(0)), b, a),
    "square": lambda _, x: x * x,
    "cube": lambda _, x: x * x * x,
}
_EXACT_POWERS = {2.0: "square", 3.0: "cube"}
# All at import: the worker that lowers a launch may not be the one that wrote it.
_MARKERS = {name: expanded(formula, f"{__name__}.{name}") for name, formula in _FORMULAS.items()}


def operated(operator: str, *operands: Expr) -> Expr:
    if operator in CURVES:
        return activated(operands[0], Activation(operator))
    if operator == "pow" and isinstance(operands[1], tirx.FloatImm) and operands[1].value in _EXACT_POWERS:
        return _MARKERS[_EXACT_POWERS[operands[1].value]](operands[0])
    return _MARKERS[operator](*operands)
