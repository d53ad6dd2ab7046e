"""The classes that a problem can meet as its sizes vary, and the C that tells them apart."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tvm_ops.planning.classes import TYPICAL_VOLUMES, VOLUMES, class_of
from tvm_ops.problem.base import Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pool, Pooling
from tvm_ops.problem.sizes import Extent, Size, evaluator, is_open, surely

_EDGE = 256  # of the samples: many strides divide it, and its cube's indices fit 32 bits
_LONG_EDGE = 2**31 - 2**12  # with which they do not
_REMAINDERS = 64  # tried on each edge. "same" padding and overhanging windows follow a size's remainder.
_MOST_CLASSES = 24  # of one problem, past which they are not told apart by volume too
C_HELPERS = """
static inline int64_t quotient(int64_t a, int64_t b) { return a / b - (a % b < 0); }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
"""


def classes_for(
    sized: Problem, arguments: int, levels: Sequence[int] = range(len(VOLUMES))
) -> list[tuple[int, Problem]]:
    """Each class with its least volume, in the order to try them.

    The extents of `sized` are sizes in that many `arguments`: a batch and then edges. `levels` are the places
    in VOLUMES to plan for; the lowest of them serves all below.
    """
    samples = _samples(sized, arguments)
    levels = sorted(levels if len(samples) * len(levels) <= _MOST_CLASSES else levels[-1:], reverse=True)
    found: dict[Problem, int] = {}
    for level in levels:
        for sample in samples:
            found[class_of(_shrunk(sample, TYPICAL_VOLUMES[level]))] = VOLUMES[level] * (level != levels[-1])
    if isinstance(sized, Pooling):
        found |= {
            class_of(each): 0 for each in _samples(sized, arguments, [1, *[_LONG_EDGE] * (arguments - 1)])
        }
    return sorted(((least, kind) for kind, least in found.items()), key=lambda entry: -entry[0])


def _samples(sized: Problem, arguments: int, base: Sequence[int] = ()) -> list[Problem]:
    """One of each class that an edge's remainder leads to, and of each combination of those."""
    base = base or [1, *[_EDGE] * (arguments - 1)]

    def at(*offsets: int) -> Problem | None:
        problem = _substituted(
            sized, evaluator([base[0], *(edge + by for edge, by in zip(base[1:], offsets, strict=True))])
        )
        return problem if min(problem.extents) > 0 else None

    def distinct(offsets: Iterator[tuple[int, ...]]) -> dict[Problem, tuple[int, ...]]:
        found: dict[Problem, tuple[int, ...]] = {}
        for each in offsets:
            if problem := at(*each):
                found.setdefault(
                    class_of(_shrunk(problem, TYPICAL_VOLUMES[-1]) if base[-1] == _EDGE else problem), each
                )
        return found

    edges = range(arguments - 1)
    telling = [
        [
            each[edge]
            for each in distinct(
                tuple(by * (other == edge) for other in edges) for by in range(_REMAINDERS)
            ).values()
        ]
        for edge in edges
    ]
    return [problem for each in distinct(itertools.product(*telling)).values() if (problem := at(*each))]


def _shrunk(problem: Problem, volume: int) -> Problem:
    """With about that many windows, and the same cells to spare."""
    if not isinstance(problem, Conv | Pool):
        return problem
    edge = max(2, round(volume ** (1 / max(1, sum(axis.out > 1 for axis in problem.axes)))))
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
