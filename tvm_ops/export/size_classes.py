"""The classes that a problem can meet as its sizes vary, and the C that tells them apart."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tvm_ops.kernels.tiled.windows import MOST_OPEN_TAPS
from tvm_ops.planning.classes import MANY_ITEMS, TYPICAL_VOLUMES, VOLUMES, class_of
from tvm_ops.problem.base import Axis, Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import AdaptivePool, Pool, Pooling
from tvm_ops.problem.sizes import Extent, Size, evaluator, is_open, surely, usual

_EDGE = 256  # of the samples: many strides divide it, and its cube's indices fit 32 bits
_LONG_EDGE = 2**31 - 2**12  # with which they do not
_REMAINDERS = 64  # tried on each edge. "same" padding and overhanging windows follow a size's remainder.
_MOST_CLASSES = 24  # of one problem, past which the smaller volumes share one
_MOST_SHAPES = 64  # classes that differ in more than volume
C_HELPERS = """
static inline int64_t quotient(int64_t a, int64_t b) { return a / b - (a % b < 0); }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
"""


def classes_for(
    sized: Problem,
    arguments: int,
    levels: Sequence[int] = range(len(VOLUMES)),
    example: Problem | None = None,
) -> list[tuple[int, Problem]]:
    """Each class with its least volume, in the order to try them.

    The extents of `sized` are sizes in that many `arguments`: a batch and then edges. `levels` are the places
    in VOLUMES to plan for; the lowest of them serves all below. An `example` with unit axes adds its class.
    """
    batch = MANY_ITEMS if usual(sized.extents[0]) >= MANY_ITEMS else 1
    samples = _samples(sized, batch, [_EDGE] * (arguments - 1))
    levels = sorted(levels, reverse=True)[: max(1, _MOST_CLASSES // max(1, len(samples)))]
    found: dict[Problem, int] = {}
    if example and not any(map(class_of(example).holds, samples)):
        found[class_of(example)] = 0
    for level in levels:
        for sample in samples:
            found[class_of(_shrunk(sample, TYPICAL_VOLUMES[level]))] = VOLUMES[level] * (level != levels[-1])
    for sample in (
        _samples(sized, batch, [_LONG_EDGE] * (arguments - 1)) if isinstance(sized, Pooling) else ()
    ):
        found.setdefault(class_of(sample), 0)
    return [(least, kind) for kind, least in found.items()]


def _samples(sized: Problem, batch: int, edges: Sequence[int]) -> list[Problem]:
    """One of each class that the edges' remainders lead to. One whose class assumes more comes first."""

    def at(sizes: Iterable[Sequence[int]]) -> Iterator[tuple[Sequence[int], Problem]]:
        problems = ((size, _substituted(sized, evaluator([batch, *size]))) for size in sizes)
        return ((size, problem) for size, problem in problems if min(problem.extents) > 0)

    @functools.cache
    def kind_of(problem: Problem) -> Problem:
        return class_of(problem if _LONG_EDGE in edges else _shrunk(problem, TYPICAL_VOLUMES[-1]))

    def telling(edge: int) -> list[int]:
        sizes = ([*edges[:edge], edges[edge] + by, *edges[edge + 1 :]] for by in range(_REMAINDERS))
        found = {(*map(kind_of, _by_axis(problem)),): size[edge] for size, problem in at(sizes)}
        return list(found.values())

    lengths = list(map(telling, range(len(edges))))
    if (count := math.prod(map(len, lengths))) > _MOST_SHAPES:
        raise ValueError(
            f"its padding follows the size in {count} ways, each a kernel of its own: give it in numbers"
        )
    samples = {kind_of(problem): problem for _, problem in at(itertools.product(*lengths))}
    return [
        samples[kind] for kind in sorted(samples, key=lambda kind: sum(map(kind.holds, samples.values())))
    ]


def _by_axis(problem: Problem) -> list[Problem]:
    """Each axis alone, since what one axis makes a class assume can hide what another would."""
    if not isinstance(problem, Conv | Pool):
        return [problem]
    return [dataclasses.replace(problem, axes=(Axis(), Axis(), axis)) for axis in problem.axes]


def _shrunk(problem: Problem, volume: int) -> Problem:
    """With about that volume, and the same cells to spare."""

    def edge_among(lengths: Iterable[int]) -> int:
        return max(2, round((volume / problem.extents[0]) ** (1 / max(1, sum(each > 1 for each in lengths)))))

    if isinstance(problem, AdaptivePool):
        edge, pairs = edge_among(problem.size), zip(problem.size, problem.out, strict=True)
        # A small whole factor would make a class of its own.
        sizes = [
            edge + (edge % out == 0 and edge <= MOST_OPEN_TAPS * out) if size > MOST_OPEN_TAPS * out else size
            for size, out in pairs
        ]
        return problem.with_extents([problem.batch, *sizes, *problem.out])
    if not isinstance(problem, Conv | Pool):
        return problem
    edge = edge_among(axis.out for axis in problem.axes)
    # No axis may lose all its cells, as a deconvolution's would.
    cuts = [
        min(axis.out - edge, (axis.size - 1) // axis.stride) if axis.out > 1 else 0 for axis in problem.axes
    ]
    sizes = [axis.size - cut * axis.stride for axis, cut in zip(problem.axes, cuts, strict=True)]
    outs = [axis.out - cut for axis, cut in zip(problem.axes, cuts, strict=True)]
    return problem.with_extents([problem.batch, *sizes, *outs, *problem.extents[7:]])


def _substituted(value: Any, evaluate: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value)(**{name: _substituted(each, evaluate) for name, each in fields.items()})
    if isinstance(value, tuple):
        return tuple(_substituted(each, evaluate) for each in value)
    return evaluate(value) if isinstance(value, Size) else value


def _differences(sized: Any, fixed: Any) -> Iterator[Extent]:
    """Between the fields of two problems, where the first has a size."""
    if dataclasses.is_dataclass(sized):
        for field in dataclasses.fields(sized):
            yield from _differences(getattr(sized, field.name), getattr(fixed, field.name))
    elif isinstance(sized, tuple):
        for pair in zip(sized, fixed, strict=True):
            yield from _differences(*pair)
    elif is_open(sized):
        yield sized - fixed


class _C(str):
    """The text of an int64 expression."""

    def __add__(self, other: object) -> "_C":
        return _C(f"({self} + {other})") if other != 0 else self

    def __mul__(self, other: object) -> "_C":  # type: ignore[override]
        return _C(f"({self} * {other})") if other != 1 else self

    __radd__, __rmul__ = __add__, __mul__  # type: ignore[assignment]


class _Arguments(list[_C]):
    def __init__(self, array: str) -> None:
        self.array = array

    def __getitem__(self, slot: Any) -> Any:
        return _C(f"{self.array}[{slot}]")


def c_text(extent: Extent, array: str) -> str:
    """For C_HELPERS, with the arguments in that array."""
    operators = {name: lambda a, b, name=name: _C(f"{name}({a}, {b})") for name in ("quotient", "smaller")}
    return str(evaluator(_Arguments(array), operators)(extent))


def c_condition(sized: Problem, least: int, kind: Problem, array: str) -> str:
    """That a call with the arguments in `array` is served by this class. Its extents must all be positive."""
    apart = _differences(*(problem.with_extents([1] * len(sized.extents)) for problem in (sized, kind)))
    tests = [f"{c_text(difference, array)} == 0" for difference in apart]
    tests += [f"{c_text(room, array)} >= 0" for room in kind.conditions(sized.extents) if not surely(0, room)]
    if least:
        tests.append(f"{c_text(sized.volume, array)} >= {least}")
    return " && ".join(dict.fromkeys(tests)) or "1"
