"""Finds the knobs of one algorithm that have the lowest prediction. Its draws are seeded."""

import bisect
import functools
import math
from collections.abc import Callable, Collection, Sequence
from random import Random

from tvm_ops.kernels.algorithm import Choices
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime import background

_OFFSPRING, _OFFSPRING_PER_PLAN, _PARENTS = 560, 5, 20
_FIRST_PARENTS_SHARE = 0.7
_MUTATIONS, _REACH = (1, 1, 2, 3), 2  # how many knobs of a child move, and by how many values at most


class KnobSearch:
    def __init__(
        self, algorithm: str, choices: Choices, timed: Collection[str], predict: Callable[[Plan], float]
    ) -> None:
        self.choices, self.predicted = choices, functools.cache(predict)
        self.free = [knob for knob, values in choices.items() if len(values) > 1 and knob not in timed]
        self._algorithm = algorithm

    def rough(self) -> list[Plan]:
        """Descents from the usual value of each knob, and from the least, which is the likeliest to fit."""
        usual = {knob: values[0] for knob, values in self.choices.items()}
        least = usual | {knob: min(self.choices[knob]) for knob in self.free}
        return [self.descend(Plan.of(self._algorithm, knobs), self.free) for knobs in (usual, least)]

    def descend(self, plan: Plan, knobs: Sequence[str]) -> Plan:
        """Moves one knob at a time, while that gains."""
        while True:
            background.check()
            start = plan
            for knob in knobs:
                plan = min((plan, *self._variants(plan, knob)), key=self.predicted)
            if plan == start:
                return plan

    def bred(self, starts: Sequence[Plan]) -> Plan:
        """Crosses and mutates the best plans so far.

        A descent stops where knobs only pay together, as a larger tile does with a smaller block.
        """
        random, plans = Random(0), {self.predicted(plan): plan for plan in reversed(starts)}
        ranking = sorted(plans)
        others = math.prod(len(self.choices[knob]) for knob in self.free) - 1
        for _ in range(min(_OFFSPRING, _OFFSPRING_PER_PLAN * others)):
            child = self._child(random, *(plans[each] for each in random.choices(ranking[:_PARENTS], k=2)))
            if (cycles := self.predicted(child)) not in plans:
                bisect.insort(ranking, cycles)
            plans[cycles] = child
        best = self.descend(plans[ranking[0]], self.free)
        for knob in self.free:  # one that makes no difference goes back to its usual value
            best = min(self._variants(best, knob), key=self.predicted)
        return best

    def _child(self, random: Random, first: Plan, second: Plan) -> Plan:
        pairs = zip(first.settings, second.settings, strict=True)
        knobs = dict(pair[random.random() > _FIRST_PARENTS_SHARE] for pair in pairs)
        for knob in random.sample(self.free, min(len(self.free), random.choice(_MUTATIONS))):
            values = sorted(self.choices[knob])
            at = values.index(knobs[knob])
            knobs[knob] = random.choice(values[max(0, at - _REACH) : at + _REACH + 1])
        return Plan.of(self._algorithm, knobs)

    def _variants(self, plan: Plan, knob: str) -> list[Plan]:
        knobs = plan.knobs
        return [Plan.of(plan.algorithm, knobs | {knob: value}) for value in self.choices[knob]]
