"""Activations, for a vector of sums in registers."""

import math

from tvm import tirx

from tvm_ops.kernels.stages.elementary import Shared, exp2, expanded, expm1, short_exp2
from tvm_ops.kernels.stages.markers import Expr, dtype_of
from tvm_ops.problem.fusion import Activation

# The minimax polynomial for log2 of the normal distribution's tail beyond x. It gives that tail within 2e-7,
# and reaches -127 at _TAIL_END.
_TAIL_SERIES = (-1, -1.15112184, -0.459041521, -0.0530276584, 0.00782349973, -0.000689340103, 2.386148e-05)
_TAIL_END = 13
_LOG2_E = 1 / math.log(2)


def activated(value: Expr, activation: Activation | None) -> Expr:
    """NaN stays NaN."""
    if activation is None:
        return value
    if activation.slope == 0:
        return _relu(value)
    if activation.slope is None and activation.kind != "elu":
        return _CURVES[activation.kind](value)
    sloped = _elu if activation.slope is None else _gently_leaky if 0 < activation.slope < 1 else _leaky
    return sloped(value, tirx.const(activation.alpha, dtype_of(value)))


@expanded
def _relu(shared: Shared, x: Expr) -> Expr:
    return tirx.Select(x < shared.number(0), shared.number(0), x)


@expanded
def _leaky(shared: Shared, x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < shared.number(0), x * slope, x)


@expanded
def _gently_leaky(shared: Shared, x: Expr, slope: Expr) -> Expr:
    """One maximum. Of NaN both its operands are NaN."""
    return tirx.Max(x, shared(x * slope))


def _logistic(shared: Shared, x: Expr) -> Expr:
    return shared.number(1) / (shared.number(1) + exp2(shared, x * shared.number(-_LOG2_E)))


@expanded
def _elu(shared: Shared, x: Expr, alpha: Expr) -> Expr:
    return tirx.Select(x < shared.number(0), alpha * expm1(shared, x), x)


@expanded
def _sigmoid(shared: Shared, x: Expr) -> Expr:
    return shared.keeping_nan(x, _logistic(shared, x))


@expanded
def _silu(shared: Shared, x: Expr) -> Expr:
    return x * _logistic(shared, x)


@expanded
def _tanh(shared: Shared, x: Expr) -> Expr:
    below = shared(expm1(shared, tirx.abs(x) * shared.number(-2)))
    negative = shared(below / (below + shared.number(2)))
    return shared.keeping_nan(x, tirx.Select(x < shared.number(0), negative, shared.number(0) - negative))


@expanded
def _gelu_tanh(shared: Shared, x: Expr) -> Expr:
    inner = x * (shared.number(1) + shared.number(0.044715) * x * x) * shared.number(math.sqrt(8 / math.pi))
    return x * _logistic(shared, inner)


def normal_share(shared: Shared, x: Expr) -> Expr:
    """The share of a standard normal distribution that lies below x, in float32's precision."""
    distance = shared(tirx.Min(tirx.abs(x), shared.number(_TAIL_END)))
    tail = shared(short_exp2(shared, shared.series(distance, _TAIL_SERIES)))
    return tirx.Select(x < shared.number(0), tail, shared.number(1) - tail)


@expanded
def _gelu(shared: Shared, x: Expr) -> Expr:
    return x * normal_share(shared, x)


_CURVES = {"sigmoid": _sigmoid, "silu": _silu, "tanh": _tanh, "gelu_tanh": _gelu_tanh, "gelu": _gelu}
