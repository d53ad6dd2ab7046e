"""Chooses plans by the cost model, without running anything."""

import functools
import itertools
import math
from typing import Any

from tvm_ops.algorithms.base import Algorithm
from tvm_ops.algorithms.registry import ALGORITHMS, algorithms_for
from tvm_ops.problem.base import Problem, ceil_div
from tvm_ops.problem.plan import Plan
from tvm_ops.schedules.machine import Machine


def predicted_cycles(problem: Problem, plan: Plan, machine: Machine, threads: int) -> float:
    """The time of the busiest thread, or infinity for a plan that must not be used."""
    estimate = ALGORITHMS[plan.algorithm].estimate(problem, machine, plan.knobs)
    if estimate is None:
        return math.inf
    return sum(estimate.cycles.values()) * ceil_div(estimate.tasks, threads) / estimate.tasks


def best_plan_of(algorithm: Algorithm[Any], problem: Problem, machine: Machine, threads: int) -> Plan:
    """Changes one knob at a time, then two listed side by side, for as long as the prediction falls."""
    choices = algorithm.choices(problem, machine, threads)
    predicted = functools.cache(lambda plan: predicted_cycles(problem, plan, machine, threads))
    best = Plan.of(algorithm.name, {knob: values[0] for knob, values in choices.items()})
    free = [knob for knob, values in choices.items() if len(values) > 1]
    while True:
        start = best
        for knobs in (*zip(free), *itertools.pairwise(free)):
            settings = itertools.product(*(choices[knob] for knob in knobs))
            changes = (dict(zip(knobs, values, strict=True)) for values in settings)
            best = min(
                (best, *(Plan.of(algorithm.name, best.knobs | change) for change in changes)), key=predicted
            )
        if best == start:
            return best


def default_plan(problem: Problem, machine: Machine, threads: int, family: str = "auto") -> Plan:
    """The plan with the lowest prediction. Raises ValueError, with the reasons, if all of a family decline."""
    wanted = [algorithm for algorithm in algorithms_for(problem) if family in ("auto", algorithm.family)]
    refusals = {algorithm: algorithm.declines(problem, machine) for algorithm in wanted}
    plans = [best_plan_of(each, problem, machine, threads) for each in wanted if not refusals[each]]
    if not plans:
        reasons = "; ".join(dict.fromkeys(filter(None, refusals.values()))) or "it has no such kernel"
        raise ValueError(f"algorithm={family!r} cannot serve this call: {reasons}")
    return min(plans, key=lambda plan: predicted_cycles(problem, plan, machine, threads))


def literal_plan(problem: Problem, machine: Machine, threads: int) -> Plan:
    """The plan to run instead when a kernel reports non-finite values. It never reports any itself."""
    return default_plan(problem, machine, threads, "literal")


def suits(problem: Problem, plan: Plan, machine: Machine, threads: int) -> bool:
    """Whether a plan from a record can be built for this problem and keeps these threads busy."""
    algorithm = ALGORITHMS.get(plan.algorithm)
    if algorithm not in algorithms_for(problem) or algorithm is None or algorithm.declines(problem, machine):
        return False
    choices, knobs = algorithm.choices(problem, machine, threads), plan.knobs
    if knobs.keys() != choices.keys() or any(knobs[knob] not in choices[knob] for knob in knobs):
        return False
    estimate = algorithm.estimate(problem, machine, knobs)
    if estimate is None:
        return False
    if estimate.tasks >= 4 * threads or estimate.tasks % threads == 0:
        return True
    default = default_plan(problem, machine, threads)
    return predicted_cycles(problem, plan, machine, threads) < 1.3 * predicted_cycles(
        problem, default, machine, threads
    )
