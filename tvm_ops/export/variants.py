"""The classes that each step of a model can meet, as the inputs' sizes vary."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_ops.export.sampling import USUAL_VOLUMES, Sampler, Samples
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.planning.classes import VOLUMES, class_of
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import is_open

LAST_RESORT = 2**62  # as a least volume


class Variant(NamedTuple):
    """Of a step's variants whose class holds a call, the first whose `least` volume it has, else the last."""

    kind: Problem
    least: int


class Variants:
    def __init__(self, source: OpenProgram, asked: Sequence[Sequence[int]] = ()) -> None:
        """`asked` are further arguments of the program to plan for."""
        sampler = Sampler(source)
        usual = np.array([*asked, *sampler.usual(asked)], float)
        self._usual, self._varied = Samples(usual), Samples(sampler.varied(usual))
        self._middle = 0 if asked else len(USUAL_VOLUMES) // 2

    def of(self, problem: Problem, by_volume: bool) -> list[Variant]:
        if not any(map(is_open, problem.extents)):
            return [Variant(problem, 0)]
        planned: dict[Problem, int] = {}
        for row in range(len(self._usual.rows)) if by_volume else [self._middle]:
            sized = problem.with_extents(self._usual.at(row, problem.extents))
            least, kind = VOLUMES[max(bisect.bisect_right(VOLUMES, sized.volume) - 1, 0)], class_of(sized)
            planned[kind] = min(least, planned.get(kind, least))
        found = sorted(map(Variant._make, planned.items()), key=lambda each: -each.least)

        def served(kind: Problem) -> np.ndarray:
            return self._varied.where(kind.conditions(problem.extents))

        covered = np.any([served(each.kind) for each in found], axis=0)
        while not covered.all():
            row = int(covered.argmin())
            kind = class_of(problem.with_extents(self._varied.at(row, problem.extents)))
            covered |= served(kind)
            assert covered[row], "a class holds the problem that it was made from"
            found.insert(0, Variant(kind, LAST_RESORT))
        return found
