"""Exponentials and powers in vector registers. LLVM would call the C library once for each lane."""

import importlib
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import ir, tirx

from tvm_ops.kernels.stages.markers import Expr, dtype_of

# By marker. A function is written out only after vectorising, so that no pass before meets its many terms.
_EXPANSIONS: dict[str, Callable[..., Expr]] = {}
# Terms of the logarithm's and the exponential's series that reach the type's precision.
_TERMS = {"float32": (4, 8), "float64": (10, 14)}
# The minimax polynomial of 2 ** x from -1/2 to 1/2, which is off by 1e-7.
_NEAR_ONE = (1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)


def expansion_of(marker: str | None) -> Callable[..., Expr] | None:
    """The process that lowers a launch may not be the one that wrote it, and imported the function."""
    if marker and marker.startswith("tvm_ops.kernels."):
        importlib.import_module(marker.rpartition(".")[0])
    return _EXPANSIONS.get(marker or "")


class Shared:
    """Writes a formula for scalars or vectors. Calling it names a value, which is then computed once."""

    def __init__(self, like: Expr) -> None:
        self.real, times, lanes = dtype_of(like).partition("x")
        self.suffix, self._lanes = times + lanes, int(lanes or 0)
        self._bindings: list[tuple[Expr, Expr]] = []

    @property
    def info(self) -> np.finfo:
        return np.finfo(self.real)

    @property
    def integer(self) -> str:
        return f"int{self.info.bits}"

    def __call__(self, value: Expr) -> Expr:
        # TVM binds a mere alias again wherever a condition holds it, and fails if the two bindings differ.
        if isinstance(value, ir.Var | ir.Constant):
            return value
        self._bindings.append((ir.Var("shared", value.ty), value))
        return self._bindings[-1][0]

    def number(self, value: float, dtype: str = "") -> Expr:
        scalar = tirx.const(value, dtype or self.real)
        return tirx.Broadcast(scalar, self._lanes) if self._lanes else scalar

    def series(self, argument: Expr, coefficients: Sequence[float]) -> Expr:
        first, *rest = coefficients
        return argument * self.series(argument, rest) + self.number(first) if rest else self.number(first)

    def keeping_nan(self, argument: Expr, value: Expr) -> Expr:
        return tirx.Select(tirx.isnan(argument), argument, value)

    def closed(self, result: Expr) -> Expr:
        for variable, value in reversed(self._bindings):
            result = tirx.Let(variable, value, result)
        return result


def expanded(formula: Callable[..., Expr], name: str = "") -> Callable[..., Expr]:
    """Makes formula(shared, *arguments) a function of the arguments, for use in a stage.

    `name` is for a formula out of a table, and begins with the table's module.
    """
    marker = name or f"{formula.__module__}.{formula.__name__}"

    def expand(*arguments: Expr) -> Expr:
        shared = Shared(arguments[0])
        return shared.closed(formula(shared, *map(shared, arguments)))

    _EXPANSIONS[marker] = expand
    return lambda *arguments: tirx.call_pure_extern(dtype_of(arguments[0]), marker, *arguments)


def fence(x: Expr) -> Expr:
    """The same float, rounded by itself. Neither TVM nor LLVM merges it with the arithmetic around it."""
    return tirx.call_llvm_pure_intrin(dtype_of(x), "llvm.arithmetic.fence", x)


def exp2(shared: Shared, log: Expr) -> Expr:
    """Of NaN it is some number."""
    number, suffix, bias = shared.number, shared.suffix, shared.info.maxexp - 1

    def two_to(whole: Expr) -> Expr:
        biased = (whole + number(bias, "int32")).astype(shared.integer + suffix)
        return tirx.reinterpret(shared.real + suffix, biased << number(shared.info.nmant, shared.integer))

    # Scaling in two steps lets the result overflow or become subnormal by itself.
    limit = 2 * bias - 4
    log = shared(tirx.Min(tirx.Max(log, number(-limit)), number(limit)))
    whole = shared((log + number(limit + 0.5)).astype("int32" + suffix) - number(limit, "int32"))
    half = shared(whole >> number(1, "int32"))
    series = [math.log(2) ** term / math.factorial(term) for term in range(_TERMS[shared.real][1])]
    return (
        shared.series(shared(log - whole.astype(shared.real + suffix)), series)
        * two_to(half)
        * two_to(whole - half)
    )


def short_exp2(shared: Shared, log: Expr) -> Expr:
    """In float32's precision and half the operations, from -127, where it is zero, to 127. It keeps NaN."""
    number, suffix = shared.number, shared.suffix
    # Adding this leaves the biased exponent of the nearest power of two in the last bits.
    rounder = number(1.5 * 2**shared.info.nmant + 127)
    rounded = shared(fence((log := shared(log)) + rounder))  # or TVM would cancel the rounding
    exponent = tirx.reinterpret(shared.integer + suffix, rounded).astype("uint32" + suffix)
    octave = tirx.reinterpret("float32" + suffix, exponent << number(23, "uint32"))
    return shared.series(shared(log - shared(rounded - rounder)), _NEAR_ONE) * octave.astype(dtype_of(log))


@expanded
def exp_below_one(shared: Shared, x: Expr) -> Expr:
    """exp(x) of a float32 up to zero. It keeps NaN, and is zero below -88."""
    log, lowest = shared(x * shared.number(1 / math.log(2))), shared.number(-127)
    return short_exp2(shared, tirx.Select(log < lowest, lowest, log))


def expm1(shared: Shared, x: Expr) -> Expr:
    """exp(x) - 1, with all its digits near zero."""
    x = shared(x)
    series = [1 / math.factorial(term + 1) for term in range(_TERMS[shared.real][1])]
    far = exp2(shared, x * shared.number(1 / math.log(2))) - shared.number(1)
    return tirx.Select(tirx.abs(x) < shared.number(0.35), x * shared.series(x, series), far)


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
    return _any_power(base, tirx.const(exponent, base.ty.dtype))


def log2(shared: Shared, base: Expr) -> Expr:
    """Of a positive, finite number. Of any other it is some number."""
    number, info, integer = shared.number, shared.info, shared.integer
    real, whole = shared.real + shared.suffix, integer + shared.suffix

    # base = mantissa * 2 ** octave, with the mantissa between the square roots of 1/2 and 2.
    subnormal = base < number(float(info.tiny))
    bits = shared(tirx.reinterpret(whole, tirx.Select(subnormal, base * number(2.0**info.nmant), base)))
    root_half = int(np.array(math.sqrt(0.5), shared.real).view(integer))
    shift = shared((bits - number(root_half, integer)) >> number(info.nmant, integer))
    mantissa = shared(tirx.reinterpret(real, bits - (shift << number(info.nmant, integer))))
    octave = shift.astype("int32" + shared.suffix).astype(real)
    octave -= tirx.Select(subnormal, number(info.nmant), number(0))
    ratio = shared((mantissa - number(1)) / (mantissa + number(1)))
    odd_terms = [2 / math.log(2) / (2 * term + 1) for term in range(_TERMS[shared.real][0])]
    return ratio * shared.series(shared(ratio * ratio), odd_terms) + octave


@expanded
def _any_power(shared: Shared, base: Expr, exponent: Expr) -> Expr:
    """2 ** (exponent * log2(base))."""
    number, result = shared.number, exp2(shared, exponent * log2(shared, base))
    zero, infinity = number(0), number(math.inf)
    at_zero, at_infinity = (
        tirx.Select(zero < exponent, *ends) for ends in ((zero, infinity), (infinity, zero))
    )
    limiting = tirx.Select(zero < base, at_infinity, at_zero)
    result = tirx.Select(tirx.And(zero < base, base < infinity), result, limiting)
    return tirx.Select(zero <= base, result, number(math.nan))
