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


class Space:
    def __init__(self, problem: Problem, machine: Machine, threads: int, family: str) -> None:
        self.problem, self.machine, self.threads = problem, machine, threads
        self.default = planner.default_plan(problem, machine, threads, family)
        algorithms = [
            algorithm
            for algorithm in algorithms_for(problem)
            if algorithm.family in planner.families_of(family) and not algorithm.declines(problem, machine)
        ]
        self.choices = {each.name: each.choices(problem, machine, threads) for each in algorithms}
        self.seeds = {each.name: planner.best_plan_of(each, problem, machine, threads) for each in algorithms}
        self.predicted = functools.cache(
            lambda plan: planner.predicted_cycles(problem, plan, machine, threads)
        )
        self.suits = functools.cache(lambda plan: planner.suits(problem, plan, machine, threads))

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

    def departures(self, plan: Plan) -> int:
        """How many knobs differ from the seed of the plan's algorithm."""
        return len(set(plan.settings) - set(self.seeds[plan.algorithm].settings))

    def leverage(self, algorithm: str, knob: str) -> float:
        """How far a change of this knob in the seed typically moves the prediction, in log time."""
        seed = self.seeds[algorithm]
        others = (plan for plan in self._neighbours(seed) if plan.knobs[knob] != seed.knobs[knob])
        moves = [abs(math.log(self.predicted(plan)) - math.log(self.predicted(seed))) for plan in others]
        return statistics.median([*filter(math.isfinite, moves)] or [0.0])

    def features(self, plan: Plan) -> dict[str, float]:
        """What a learned model may know of a plan. The names mean the same in every problem."""
        estimate = ALGORITHMS[plan.algorithm].estimate(self.problem, self.machine, plan.knobs)
        assert estimate is not None
        total, seed = sum(estimate.cycles.values()), self.seeds[plan.algorithm].knobs
        return {
            plan.algorithm: 1.0,
            "slowdown": math.log(self.predicted(plan) / self.predicted(self.default)),
            "tasks per thread": estimate.tasks / self.threads,
            "flops per byte": self.problem.flops / self.problem.nbytes,
            **{f"share of {cause}": cycles / total for cause, cycles in estimate.cycles.items()},
            **{f"knob {knob}": value for knob, value in plan.settings},
            **{f"step in {knob}": value - seed[knob] for knob, value in plan.settings},
        }

    def _neighbours(self, plan: Plan) -> Iterator[Plan]:
        knobs = plan.knobs
        for knob, values in self.choices[plan.algorithm].items():
            yield from (
                Plan.of(plan.algorithm, knobs | {knob: value}) for value in values if value != knobs[knob]
            )
