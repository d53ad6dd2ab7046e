"""Powers in vector registers. LLVM would call the C library once for each lane."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import ir, tirx

from tvm_ops.kernels.stages.markers import Expr

POWER = "tvm_ops.power"
# Terms of the logarithm's and the exponential's series that reach the type's precision.
_TERMS = {"float32": (4, 8), "float64": (10, 14)}


def power(base: Expr, exponent: float) -> Expr:
    """base ** exponent. Unless the exponent is a small integer, a negative base gives NaN."""
    one = tirx.const(1, base.ty.dtype)
    if exponent in (0, 1, 2, 3, 4):
        return math.prod([base] * int(exponent), start=one)
    if exponent == 0.5:
        return tirx.sqrt(base)
    if exponent == 0.75:
        return tirx.sqrt(base) * tirx.sqrt(tirx.sqrt(base))
    if exponent in (-0.5, -0.75, -1):
        return one / power(base, -exponent)
    return tirx.call_pure_extern(base.ty, POWER, base, tirx.const(exponent, base.ty.dtype))


def expand_power(base: Expr, exponent: Expr) -> Expr:
    """2 ** (exponent * log2(base)) for scalars or vectors. The compiler puts this in POWER's place."""
    real, times, lanes = str(base.ty.dtype).partition("x")
    info, suffix = np.finfo(real), times + lanes
    integer, bias = f"int{info.bits}", info.maxexp - 1
    log_terms, exp_terms = _TERMS[real]
    bindings: list[tuple[Expr, Expr]] = []

    def let(value: Expr) -> Expr:
        bindings.append((ir.Var("shared", value.ty), value))
        return bindings[-1][0]

    def number(value: float, dtype: str = real) -> Expr:
        scalar = tirx.const(value, dtype)
        return tirx.Broadcast(scalar, int(lanes)) if lanes else scalar

    def series(argument: Expr, coefficients: Sequence[float]) -> Expr:
        first, *rest = coefficients
        return argument * series(argument, rest) + number(first) if rest else number(first)

    def two_to(whole: Expr) -> Expr:
        biased = (whole + number(bias, "int32")).astype(integer + suffix)
        return tirx.reinterpret(real + suffix, biased << number(info.nmant, integer))

    # base = mantissa * 2 ** octave, with the mantissa between the square roots of 1/2 and 2.
    base = let(base)
    subnormal = base < number(float(info.tiny))
    normal = tirx.Select(subnormal, base * number(2.0**info.nmant), base)
    bits = let(tirx.reinterpret(integer + suffix, normal))
    root_half = int(np.array(math.sqrt(0.5), real).view(integer))
    shift = let((bits - number(root_half, integer)) >> number(info.nmant, integer))
    mantissa = let(tirx.reinterpret(real + suffix, bits - (shift << number(info.nmant, integer))))
    octave = shift.astype("int32" + suffix).astype(real + suffix)
    octave -= tirx.Select(subnormal, number(info.nmant), number(0))
    ratio = let((mantissa - number(1)) / (mantissa + number(1)))
    odd_terms = [2 / math.log(2) / (2 * term + 1) for term in range(log_terms)]
    log = exponent * (ratio * series(let(ratio * ratio), odd_terms) + octave)

    # Scaling in two steps lets the result overflow or become subnormal by itself.
    limit = 2 * bias - 4
    log = let(tirx.Min(tirx.Max(log, number(-limit)), number(limit)))
    whole = let((log + number(limit + 0.5)).astype("int32" + suffix) - number(limit, "int32"))
    half = let(whole >> number(1, "int32"))
    exp_series = [math.log(2) ** term / math.factorial(term) for term in range(exp_terms)]
    result = series(let(log - whole.astype(real + suffix)), exp_series) * two_to(half) * two_to(whole - half)

    zero, infinity = number(0), number(math.inf)
    at_zero, at_infinity = (
        tirx.Select(zero < exponent, *ends) for ends in ((zero, infinity), (infinity, zero))
    )
    limiting = tirx.Select(zero < base, at_infinity, at_zero)
    result = tirx.Select(tirx.And(zero < base, base < infinity), result, limiting)
    result = tirx.Select(zero <= base, result, number(math.nan))
    for variable, value in reversed(bindings):
        result = tirx.Let(variable, value, result)
    return result
