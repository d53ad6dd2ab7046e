"""The search space of a problem: every plan of every algorithm that accepts it."""

import functools
import math
import statistics
from collections.abc import Iterable, Iterator

from tvm_ops.kernels.registry import ALGORITHMS, algorithms_for
from tvm_ops.machine.table import Machine
from tvm_ops.planning import planner
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan

_PRUNED_ABOVE = 3.0  # times the best prediction
_SECOND_STEPS = 6  # neighbours of a plan whose own neighbours count too, for knobs that only pay together


class SearchSpace:
    def __init__(self, problem: Problem, machine: Machine, threads: int, family: str) -> None:
        self.problem, self.machine, self.threads = problem, machine, threads
        self.default = planner.default_plan(problem, machine, threads, family)
        algorithms = [
            algorithm
            for algorithm in algorithms_for(problem)
            if algorithm.family in planner.families_of(family) and not algorithm.declines(problem, machine)
        ]
        self.choices = {each.name: each.choices(problem, machine, threads) for each in algorithms}
        self._estimate = functools.cache(
            lambda plan: ALGORITHMS[plan.algorithm].estimate(problem, machine, plan.knobs)
        )
        self.suits = functools.cache(lambda plan: planner.suits(problem, plan, machine, threads))

    @functools.cached_property
    def seeds(self) -> dict[str, Plan]:
        subject = (self.problem, self.machine, self.threads)
        return {name: planner.best_plan_of(ALGORITHMS[name], *subject) for name in self.choices}

    def around(self, centres: Iterable[Plan]) -> list[Plan]:
        """The promising plans within two knobs of these or of an algorithm's seed, best predicted first."""
        found: dict[Plan, None] = {}
        for centre in dict.fromkeys([*centres, *self.seeds.values()]):
            near = sorted(self._neighbours(centre), key=self.predicted)
            found |= dict.fromkeys([centre, *near])
            for step in near[:_SECOND_STEPS]:
                found |= dict.fromkeys(self._neighbours(step))
        limit = _PRUNED_ABOVE * self.predicted(self.default)
        return sorted((plan for plan in found if self.predicted(plan) < limit), key=self.predicted)

    def without_duplicates(self, plans: Iterable[Plan], taken: Iterable[Plan]) -> list[Plan]:
        """The first of each set that does the same work, as when a knob is past what the layer can use."""
        found: dict[object, Plan | None] = dict.fromkeys(map(self._work, taken))
        for plan in plans:
            found.setdefault(self._work(plan), plan)
        return [plan for plan in found.values() if plan]

    def _work(self, plan: Plan) -> object:
        """Only a fitted model counts closely enough to tell."""
        algorithm, estimate = ALGORITHMS[plan.algorithm], self._estimate(plan)
        if not estimate or not estimate.model:
            return plan
        unseen = (plan.knobs.get(knob) for knob in algorithm.timed)
        return plan.algorithm, float(estimate.tasks), *estimate.cycles.items(), *unseen

    def predicted(self, plan: Plan) -> float:
        estimate = self._estimate(plan)
        return (
            sum(planner.weighted_cycles(estimate, self.machine, self.threads).values())
            if estimate
            else math.inf
        )

    def sensitivity(self, algorithm: str, knob: str) -> float:
        """How far a change of this knob in the seed typically moves the prediction, in log time."""
        seed = self.seeds[algorithm]
        others = (plan for plan in self._neighbours(seed) if plan.knobs[knob] != seed.knobs[knob])
        moves = [abs(math.log(self.predicted(plan)) - math.log(self.predicted(seed))) for plan in others]
        return statistics.median([*filter(math.isfinite, moves)] or [0.0])

    def _neighbours(self, plan: Plan) -> Iterator[Plan]:
        knobs = plan.knobs
        for knob, values in self.choices[plan.algorithm].items():
            yield from (
                Plan.of(plan.algorithm, knobs | {knob: value}) for value in values if value != knobs[knob]
            )
