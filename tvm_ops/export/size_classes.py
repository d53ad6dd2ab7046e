"""The classes that a problem can meet as its sizes vary, and the conditions that tell them apart."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_ops.export.sampling import Sampler, Samples
from tvm_ops.graph.open_program import OpenProgram, Requirement
from tvm_ops.machine.table import Machine
from tvm_ops.planning.classes import MANY_ITEMS, TYPICAL_VOLUMES, class_of, volumes_of
from tvm_ops.problem.base import Axis, Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pool
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, evaluator, is_open, surely

_MOST_CLASSES = 24  # of a layer, past which the smaller volumes share one
_MOST_REMAINDERS = 64  # that are tried on an edge, and classes of a layer that differ by them


class SizeClass(NamedTuple):
    """A call takes the first class for which it has the `least` volume, and no negative `conditions`."""

    kind: Problem
    least: int = 0
    conditions: tuple[Extent, ...] = ()


def classes_of_steps(
    source: OpenProgram, machines: Sequence[Machine], asked: Sequence[Sequence[int]] = ()
) -> Iterator[dict[Machine, list[SizeClass]]]:
    """Of each step of a model. `asked` are arguments of its program to plan for, beside the usual ones."""
    sampler = Sampler([port.shape for port in source.inputs], source.requirements)
    usual = Samples([*asked, *sampler.usual(asked)])
    varied, middle = Samples(sampler.varied(usual.rows)), 0 if asked else len(usual.rows) // 2
    for step in source.program.steps:
        planned = [_substituted(step.problem, usual.evaluator(row)) for row in range(len(usual.rows))]
        every, one = (_classes(step.problem, each, varied) for each in (planned, [planned[middle]]))
        yield {machine: every if _goes_by_volume(machine) else one for machine in machines}


def classes_of_layer(sized: Problem, count: int, example: Problem, machine: Machine) -> list[SizeClass]:
    """Of a problem in `count` arguments, a batch and then edges. The `example` is the size in the file."""
    batch = MANY_ITEMS if example.extents[0] >= MANY_ITEMS else 1
    volumes = TYPICAL_VOLUMES[::-1] if _goes_by_volume(machine) else TYPICAL_VOLUMES[-2:-1]
    first = _sizes_near(sized, batch, count - 1, volumes[0])
    others = volumes[1 : _MOST_CLASSES // len({class_of(_at_size(sized, size)) for size in first})]
    sizes = [*first, *(size for volume in others for size in _sizes_near(sized, batch, count - 1, volume))]
    planned = [_at_size(sized, size) for size in sizes]
    sampler = Sampler([("open",) * count], extent_requirements(sized))
    found = _classes(sized, planned, Samples(sampler.varied(np.array(first, float))))
    if not any(map((own := class_of(example)).holds, planned)):  # as with a unit axis
        found.insert(0, SizeClass(own, 0, _conditions(sized, own)))
    return found


def _goes_by_volume(machine: Machine) -> bool:
    """A CPU without AVX2 is slow anyway, and gets one class of volume."""
    return machine.has_fma


def _classes(sized: Problem, planned: Iterable[Problem], varied: Samples) -> list[SizeClass]:
    """Those of the `planned` sizes, and as many more as it takes to hold all the `varied` ones."""
    if not any(map(is_open, sized.extents)):
        return [SizeClass(sized)]
    volumes: dict[Problem, int] = {}
    for problem in planned:
        least = max((each for each in volumes_of(problem) if each <= problem.volume), default=0)
        kind = class_of(problem)
        volumes[kind] = min(least, volumes.get(kind, least))
    lowest = min(volumes.values())
    found = [
        SizeClass(kind, least * (least > lowest), _conditions(sized, kind)) for kind, least in volumes.items()
    ]
    # Of one volume, a class that assumes more comes first.
    found.sort(key=lambda each: (-each.least, varied.where(each.conditions).sum()))
    for each in found[::-1]:  # a class serves below its volume too, if no smaller one assumes the same
        if not any(other.conditions == each.conditions for other in found if not other.least):
            found.append(each._replace(least=0))
    covered = np.any([varied.where(each.conditions) for each in found], axis=0)
    while not covered.all():
        row = int(covered.argmin())
        kind = class_of(_substituted(sized, varied.evaluator(row)))
        found.append(SizeClass(kind, 0, _conditions(sized, kind)))
        covered |= varied.where(found[-1].conditions)
        assert covered[row], "a class holds the problem that it was made from"
    return found


def extent_requirements(sized: Problem) -> list[Requirement]:
    failure = "at this size an axis of the layer's output would have too few or too many cells"
    ranges = (pair for extent in sized.extents for pair in ((1, extent), (extent, MAX_EXTENT)))
    return [
        Requirement(low, high, False, failure) for low, high in dict.fromkeys(ranges) if not surely(low, high)
    ]


def _at_size(sized: Problem, arguments: Sequence[int]) -> Any:
    return _substituted(sized, evaluator(arguments))


def _sizes_near(sized: Problem, batch: int, rank: int, volume: int) -> list[Sequence[int]]:
    """Of about that volume, and one in each class that the edges' remainders lead to."""
    edge = max(2, round((volume / batch) ** (1 / rank)))
    if not isinstance(sized, Conv | Pool):
        # Two, since adaptive pooling by a whole factor is a class of its own.
        return [(batch, *[edge + more] * rank) for more in (0, 1)]

    def lengths(slot: int) -> Iterable[int]:
        def alone(length: int) -> Any:
            """One axis, since what another makes a class assume could hide what this one would."""
            problem = _at_size(sized, [batch, *(length if at == slot else edge for at in range(rank))])
            return dataclasses.replace(problem, axes=(Axis(), Axis(), problem.axes[slot - rank]))

        def positions(length: int) -> int:
            axis = _substituted(sized.axes[slot - rank], evaluator([length] * (1 + rank)))
            return int(axis.out * (axis.size > 0))

        wanted = min(edge, positions(MAX_EXTENT // 2))
        start = bisect.bisect_left(range(MAX_EXTENT), wanted, 1, key=positions)
        alike = (
            each for each in range(start, start + _MOST_REMAINDERS) if positions(each) == positions(start)
        )
        return {class_of(alone(length)): length for length in alike}.values()

    edges = [list(lengths(slot)) for slot in range(rank)]
    if (count := math.prod(map(len, edges))) > _MOST_REMAINDERS:
        raise ValueError(
            f"its padding follows the size in {count} ways, each a kernel of its own: give it in numbers"
        )
    return list(itertools.product([batch], *edges))


def _conditions(sized: Problem, kind: Problem) -> tuple[Extent, ...]:
    apart = list(_differences(*(problem.with_extents([1] * len(sized.extents)) for problem in (sized, kind))))
    found = [*apart, *(-each for each in apart), *kind.conditions(sized.extents)]
    return tuple(sorted({each for each in found if not surely(0, each)}, key=str))


def _substituted(value: Any, evaluate: Callable[[Extent], int]) -> Any:
    """Not only a problem's extents are open: "same" padding follows the size too."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value)(**{name: _substituted(each, evaluate) for name, each in fields.items()})
    if isinstance(value, tuple):
        return tuple(_substituted(each, evaluate) for each in value)
    return evaluate(value) if is_open(value) else value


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
