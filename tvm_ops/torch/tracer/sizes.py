"""The numbers that a traced model gets as its sizes.

They pass for ints and floats. Arithmetic that `Size` can express stays open. Whatever else reads one gets the
example's value, and leaves a condition under which it would get the same.
"""

import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from tvm_ops.problem.sizes import Extent, ceil_div, is_open, larger, surely

# With a longer fraction, or more than one division, a float would round where a ratio does not.
_MOST_DENOMINATOR = 1024


class Condition(NamedTuple):
    """That left stands in `relation` to right: "==", "!=" or "<=". `fixes` if Python took a size's value."""

    left: Extent
    relation: str
    right: Extent
    line: str
    fixes: bool


class Conditions:
    """Those of one call. Once it is over, any use of its sizes takes their values."""

    def __init__(self, line: Callable[[], str]) -> None:
        self.found: dict[tuple[Extent, str, Extent], Condition] = {}
        self.is_over = False
        self._line = line

    def add(self, left: Extent, relation: str, right: Extent, fixes: bool = False) -> None:
        holds = relation == "<=" and surely(left, right)
        if is_open(left - right) and not holds and (left, relation, right) not in self.found:
            self.found[left, relation, right] = Condition(left, relation, right, self._line(), fixes)


class OpenNumber:
    """`example` is its value in this call, and `exact` that before rounding.

    In any call it is `dividend` / `divisor`, and `divisor` is positive.
    """

    def __init__(
        self, conditions: Conditions, example: Any, exact: Fraction, numerator: Extent, denominator: Extent
    ) -> None:
        self.conditions, self.example, self.exact = conditions, example, exact
        self.dividend, self.divisor = numerator, denominator

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def fixed(self) -> Any:
        left, right = self.dividend * self.exact.denominator, self.divisor * self.exact.numerator
        self.conditions.add(left, "==", right, fixes=True)
        return self.example

    def __getattr__(self, name: str) -> Any:
        getattr(self.example, name)  # a probe for what no number has fixes nothing
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(self.fixed())

    def __int__(self) -> int:
        return int(fixed(self.__trunc__()))

    def __hash__(self) -> int:
        # It only keys a cache by shapes, and does without one for sizes that have no hash.
        if sys._getframe(1).f_globals.get("__name__") == "einops.einops":
            raise TypeError("an open size has no hash")
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.fixed(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.example), (self.fixed(),)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self

    __copy__ = __pos__ = __deepcopy__

    def __neg__(self) -> Any:
        return self._like(-self.example, -self.exact, -self.dividend, self.divisor)

    def __abs__(self) -> Any:
        numerator = larger(self.dividend, -self.dividend)
        return self._like(abs(self.example), abs(self.exact), numerator, self.divisor)

    def __floor__(self) -> Any:
        return open_int(self.conditions, math.floor(self.example), self.dividend // self.divisor)

    def __ceil__(self) -> Any:
        return open_int(self.conditions, math.ceil(self.example), ceil_div(self.dividend, self.divisor))

    def __trunc__(self) -> Any:
        is_floor = self.divisor == 1 or _compared(operator.ge, self, 0)
        return self.__floor__() if is_floor else self.__ceil__()

    def __round__(self, digits: int | None = None) -> Any:
        return self.__floor__() if self.divisor == 1 and digits is None else round(self.fixed(), digits)

    def __divmod__(self, other: Any) -> Any:
        return _calculated(operator.floordiv, self, other), _calculated(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _calculated(operator.floordiv, other, self), _calculated(operator.mod, other, self)

    def _like(self, example: Any, exact: Fraction, numerator: Extent, denominator: Extent) -> Any:
        if not is_open(numerator) and not is_open(denominator):
            return example
        kind = OpenInt if type(example) is int else OpenFloat
        return kind(self.conditions, example, exact, numerator, denominator)


# PyTorch's argument parser hands its own symbolic numbers to a function mode unread.
class OpenInt(OpenNumber, torch.SymInt):  # type: ignore[misc]
    def __index__(self) -> int:
        return int(self.fixed())

    def __invert__(self) -> Any:
        return -1 - self


class OpenFloat(OpenNumber, torch.SymFloat):  # type: ignore[misc]
    def is_integer(self) -> bool:
        return bool(self == self.__floor__())


def open_int(conditions: Conditions, example: int, extent: Extent) -> Any:
    return OpenInt(conditions, example, Fraction(example), extent, 1) if is_open(extent) else example


def fixed(value: Any) -> Any:
    return value.fixed() if isinstance(value, OpenNumber) else value


def _current(value: Any) -> Any:
    if isinstance(value, OpenNumber):
        return value.fixed() if value.conditions.is_over else value
    return value.item() if isinstance(value, np.int64 | np.float64) else value


def _ratio(value: Any) -> tuple[Extent, Extent] | None:
    if isinstance(value, OpenNumber):
        return value.dividend, value.divisor
    is_finite = isinstance(value, int | float) and math.isfinite(value)
    return value.as_integer_ratio() if is_finite and _is_unrounded(value.as_integer_ratio()[1]) else None


def _is_unrounded(denominator: Extent) -> bool:
    return not is_open(denominator) and _MOST_DENOMINATOR % denominator == 0


def _compared(compare: Callable[[Any, Any], bool], first: Any, second: Any) -> bool:
    first, second = _current(first), _current(second)
    opened = [each for each in (first, second) if isinstance(each, OpenNumber)]
    if not opened or not (one := _ratio(first)) or not (other := _ratio(second)):
        return compare(fixed(first), fixed(second))
    a, b = (getattr(each, "example", each) for each in (first, second))
    left, right, conditions = one[0] * other[1], other[0] * one[1], opened[0].conditions
    if compare in (operator.eq, operator.ne):
        conditions.add(left, "==" if a == b else "!=", right)
    else:
        gap = int(compare(a, b) != compare(0, 0))  # whether equal ones would give the other answer
        is_below = compare(a, b) == compare(0, 1)
        conditions.add(*((left + gap, "<=", right) if is_below else (right + gap, "<=", left)))
    return compare(a, b)


def _calculated(calculate: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    first, second = _current(first), _current(second)
    opened = [each for each in (first, second) if isinstance(each, OpenNumber)]
    one, other = _ratio(first), _ratio(second)
    if not opened or not one or not other or not _is_unrounded(one[1]) or not _is_unrounded(other[1]):
        return calculate(fixed(first), fixed(second))
    a, b = (getattr(each, "example", each) for each in (first, second))
    left, right, denominator = one[0] * other[1], other[0] * one[1], one[1] * other[1]
    if calculate in (operator.add, operator.sub):
        ratio = calculate(left, right), denominator
    elif calculate is operator.mul:
        ratio = one[0] * other[0], denominator
    elif calculate is operator.pow and isinstance(a, int) and type(second) is int and 0 <= second <= 3:
        ratio = math.prod([left] * second), 1
    elif calculate in (operator.truediv, operator.floordiv, operator.mod) and _compared(
        operator.gt, second, 0
    ):
        ratio = (left, right) if calculate is operator.truediv else (left // right, 1)
        ratio = (left - ratio[0] * right, denominator) if calculate is operator.mod else ratio
    else:
        return calculate(fixed(first), fixed(second))
    return opened[0]._like(calculate(a, b), calculate(Fraction(a), Fraction(b)), *ratio)


def _method(apply: Callable[..., Any], function: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: OpenNumber, other: Any) -> Any:
        if not isinstance(other, Number):
            return NotImplemented
        return apply(function, other, self) if reflected else apply(function, self, other)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(OpenNumber, f"__{_name}__", _method(_compared, getattr(operator, _name)))
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    setattr(OpenNumber, f"__{_name}__", _method(_calculated, getattr(operator, f"__{_name}__")))
    setattr(OpenNumber, f"__r{_name}__", _method(_calculated, getattr(operator, f"__{_name}__"), True))
