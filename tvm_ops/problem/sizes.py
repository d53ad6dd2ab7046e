"""Extents that a kernel learns only when it is called.

A `Size` stands wherever an integer extent may, and arithmetic on it gives another, so one piece of code
tiles both a fixed and an open problem. It has no order and no truth: ask `surely`. In arithmetic
with a float it counts as its typical value, which is what the cost model wants.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_EXTENT = 2**31 - 1  # of a batch, a channel count or one axis
CLASS_SPREAD = math.sqrt(8)  # a class spans volumes of one to eight, with its typical one in between
Extent = Any  # an int or a Size


@dataclass(frozen=True, order=True)
class Atom:
    """One of the kernel's arguments, or an operation that a polynomial cannot express."""

    text: str
    operator: str = field(compare=False)
    operands: tuple[Extent, ...] = field(compare=False)
    low: float = field(compare=False)
    high: float = field(compare=False)
    typical: float = field(compare=False)


Terms = dict[tuple[Atom, ...], int]  # each product of atoms and its coefficient


class Size:
    """A polynomial in atoms. Two are equal only if they are so for every call."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @functools.cached_property
    def _text(self) -> str:
        products = (
            [str(factor), *(atom.text for atom in atoms)] for atoms, factor in sorted(self.terms.items())
        )
        return "+".join(map("*".join, products))

    @functools.cached_property
    def typical(self) -> float:
        return sum(
            math.prod((a.typical for a in atoms), start=factor) for atoms, factor in self.terms.items()
        )

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._text == other._text

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time")

    def __float__(self) -> float:
        return float(self.typical)

    def __add__(self, other: Extent) -> Extent:
        return self.typical + other if isinstance(other, float) else _sum(self, other)

    def __mul__(self, other: Extent) -> Extent:
        return self.typical * other if isinstance(other, float) else _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _quotient(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def __truediv__(self, other: Extent) -> float:
        return self.typical / float(other)

    def __rtruediv__(self, other: Extent) -> float:
        return other / self.typical


def _terms(extent: Extent) -> Terms:
    return extent.terms if isinstance(extent, Size) else {(): int(extent)}


def _of_terms(terms: Terms) -> Extent:
    kept = {atoms: factor for atoms, factor in terms.items() if factor}
    return Size(kept) if any(kept) else kept.get((), 0)


def _atom(operator: str, operands: tuple[Extent, ...], low: float, high: float, typical: float) -> Size:
    text = f"{operator}({','.join(map(str, operands))})"
    return Size({(Atom(text, operator, operands, low, high, min(max(typical, low), high)),): 1})


@functools.lru_cache(8192)
def _sum(first: Extent, second: Extent) -> Extent:
    left, right = _terms(first), _terms(second)
    return _of_terms({atoms: left.get(atoms, 0) + right.get(atoms, 0) for atoms in left | right})


@functools.lru_cache(8192)
def _product(first: Extent, second: Extent) -> Extent:
    terms: Terms = {}
    for atoms, factor in _terms(first).items():
        for others, other_factor in _terms(second).items():
            joined = tuple(sorted(atoms + others))
            terms[joined] = terms.get(joined, 0) + factor * other_factor
    return _of_terms(terms)


@functools.lru_cache(8192)
def _quotient(dividend: Extent, divisor: Extent) -> Extent:
    """Rounded down, by a divisor of at least one."""
    terms, (low, high) = _terms(dividend), bounds(dividend)
    if dividend == divisor:
        return 1
    if not is_open(divisor) and not any(factor % divisor for atoms, factor in terms.items() if atoms):
        return _of_terms({atoms: factor // divisor for atoms, factor in terms.items()})
    ends = [end // max(by, 1) for end in (low, high) for by in bounds(divisor)]
    if min(ends) == max(ends):
        return ends[0]
    # The mean remainder, if half of all edges are multiples of four, as networks with strides need.
    remainder = (float(divisor) - 1) / 2
    if not is_open(divisor):
        step = math.gcd(divisor, 4)
        remainder = (remainder + (divisor - step) / 2 + terms.get((), 0) % step) / 2
    return _atom(
        "quotient", (dividend, divisor), min(ends), max(ends), (float(dividend) - remainder) / divisor
    )


@functools.lru_cache(8192, typed=True)
def argument(slot: int, typical: float, low: int = 1, high: int = MAX_EXTENT) -> Size:
    """The extent at that place in a problem's `extents`."""
    return _atom("argument", (slot, typical, low, high), low, high, typical)


@functools.lru_cache(8192, typed=True)
def assumed(extent: Extent, typical: float, low: int, high: int) -> Size:
    """An extent that the caller promises to lie from `low` to `high`."""
    return _atom("assumed", (extent, typical, low, high), low, high, typical)


def opaque(*counts: Extent) -> list[Extent]:
    """Each as an open extent of its own, so that a launch's code is the same whatever they are."""
    return [assumed(count, place, 1, 2**62) for place, count in enumerate(counts, 1)]


def is_open(extent: Extent) -> bool:
    return isinstance(extent, Size)


def ceil_div(dividend: Extent, divisor: Extent) -> Extent:
    return (dividend + (divisor - 1)) // divisor


def round_up(value: Extent, multiple: int) -> Extent:
    return ceil_div(value, multiple) * multiple


@functools.lru_cache(8192, typed=True)
def bounds(extent: Extent) -> tuple[Any, Any]:
    """The least and the most that it can be."""
    low = high = 0
    for atoms, factor in _terms(extent).items():
        ends: list[Any] = [factor]
        for atom in atoms:
            ends = [end * bound for end in (min(ends), max(ends)) for bound in (atom.low, atom.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def surely(lesser: Extent, greater: Extent) -> bool:
    """Whether lesser <= greater in every call."""
    room = greater - lesser
    return bool((bounds(room)[0] if is_open(room) else room) >= 0)


def smaller(first: Extent, second: Extent) -> Extent:
    if not is_open(first) and not is_open(second):
        return min(first, second)
    for one, other in ((first, second), (second, first)):
        if surely(one, other):
            return one
    low, high = map(min, bounds(first), bounds(second))
    return _atom("smaller", (first, second), low, high, min(float(first), float(second)))


def larger(first: Extent, second: Extent) -> Extent:
    return -smaller(-first, -second)


def capped(block: int, extent: Extent) -> int:
    """A block's size, which need not pass a fixed extent."""
    return block if is_open(extent) else min(block, extent)


def evened(block: int, extent: Extent) -> Extent:
    """The size of as many blocks as those of `block` would be, when they share the extent evenly."""
    return 1 if block == 1 else ceil_div(extent, ceil_div(extent, block))


def divides(divisor: int, extent: Extent) -> bool:
    """Whether it does so in every call."""
    return not any(factor % divisor for factor in _terms(extent).values())


def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """By long division of the polynomials. None if that leaves a remainder."""
    if not is_open(divisor):
        return dividend // divisor if divides(divisor, dividend) else None

    def leading(extent: Extent) -> tuple[Counter[Atom], int]:
        atoms, factor = max(_terms(extent).items(), key=lambda term: (len(term[0]), term[0]))
        return Counter(atoms), factor

    found, (below, by) = 0, leading(divisor)
    for _ in range(len(_terms(dividend))):  # a quotient of sizes has no more terms than that
        above, factor = leading(dividend - found * divisor)
        if not factor or factor % by or not below <= above:
            break
        found += _of_terms({tuple((above - below).elements()): factor // by})
    return found if found * divisor == dividend else None


def usual(extent: Extent) -> int:
    """The extent, or a whole number near its typical value."""
    return max(1, round(extent.typical)) if is_open(extent) else extent


OPERATORS: dict[str, Callable[..., Any]] = {"quotient": lambda a, b: a // b, "smaller": smaller}
MAKERS: dict[str, Callable[..., Any]] = {"argument": argument, "assumed": assumed} | OPERATORS


def evaluator(
    arguments: Sequence[Any], operators: Mapping[str, Callable[..., Any]] = OPERATORS
) -> Callable[[Extent], Any]:
    """An extent's value in a call. Arguments may be anything that adds and multiplies, sizes too."""

    @functools.cache
    def of_atom(atom: Atom) -> Any:
        if atom.operator == "argument":
            return arguments[atom.operands[0]]
        if atom.operator == "assumed":
            return of_extent(atom.operands[0])
        return operators[atom.operator](*map(of_extent, atom.operands))

    def of_extent(extent: Extent) -> Any:
        return sum(
            math.prod(map(of_atom, atoms), start=factor) for atoms, factor in sorted(_terms(extent).items())
        )

    return of_extent


def evaluated(
    extent: Extent, arguments: Sequence[Any], operators: Mapping[str, Callable[..., Any]] = OPERATORS
) -> Any:
    return evaluator(arguments, operators)(extent)


def with_typical(extent: Extent, typical: float) -> Extent:
    """The same in every call, with that typical value for each of its arguments."""

    def of_atom(atom: Atom) -> Extent:
        operands = [with_typical(each, typical) if is_open(each) else each for each in atom.operands]
        if atom.operator == "argument":
            operands[1] = typical
        return MAKERS[atom.operator](*operands)

    return sum(math.prod(map(of_atom, atoms), start=factor) for atoms, factor in _terms(extent).items())


def assumptions(extent: Extent) -> Iterator[Extent]:
    """What must not be negative in a call, for the bounds of this extent to hold."""
    for atom in {atom for atoms in _terms(extent) for atom in atoms}:
        if atom.operator in ("argument", "assumed"):
            own = Size({(atom,): 1})
            yield from (own - int(atom.low), int(atom.high) - own)
        for operand in filter(is_open, atom.operands):
            yield from assumptions(operand)


@functools.lru_cache(4096)
def slots_of(extent: Extent) -> frozenset[int]:
    """The arguments that it follows from."""
    found: set[int] = set()
    for atom in itertools.chain(*extent.terms) if is_open(extent) else ():
        found.update(*([atom.operands[:1]] if atom.operator == "argument" else map(slots_of, atom.operands)))
    return frozenset(found)


def to_json(extent: Extent) -> Any:
    """An integer, or a list of terms: each a coefficient and its atoms, as [operator, operands...]."""
    if not is_open(extent):
        return extent
    return [
        [factor, *([atom.operator, *map(to_json, atom.operands)] for atom in atoms)]
        for atoms, factor in sorted(extent.terms.items())
    ]


def from_json(stored: Any) -> Extent:
    """The inverse of to_json. Raises LookupError, TypeError or ValueError on anything else."""
    if isinstance(stored, int | float):
        return stored
    return sum(
        math.prod(
            (MAKERS[operator](*map(from_json, operands)) for operator, *operands in atoms), start=int(factor)
        )
        for factor, *atoms in stored
    )
