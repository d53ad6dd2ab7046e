"""Chooses plans by the cost model, without running anything."""

import functools
import math
from typing import Any

from tvm_ops.kernels.algorithm import DERIVED, Algorithm, Estimate
from tvm_ops.kernels.registry import ALGORITHMS, algorithms_for
from tvm_ops.machine.detection import cpu_name
from tvm_ops.machine.table import Machine
from tvm_ops.planning.knob_search import KnobSearch
from tvm_ops.planning.weights import weights_for
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.problem.sizes import CLASS_SPREAD, Extent, ceil_div, divides, is_open

_BRED_WITHIN = 1.4  # an algorithm that starts this far behind the best does not catch up
_CLEAR_GAIN = 0.95
_STRAGGLING = 0.15  # of a task: threads do not finish together even when the tasks divide evenly
_STARVING = 1.2  # times an even share


def busiest_share(tasks: Extent, threads: int) -> float:
    """The share of all the work that the last thread to finish does."""
    if isinstance(tasks, int) or float(tasks).is_integer():
        return float(ceil_div(int(float(tasks)), threads) + _STRAGGLING * (threads > 1)) / float(tasks)
    # An open count leaves the last round half full, on average. The class's least volume must not starve.
    idle = 0 if is_open(tasks) and divides(threads, tasks) else (threads - 1) / 2
    counts = (float(tasks), max(1.0, float(tasks) / CLASS_SPREAD))
    rounds = (max(1, (count + idle) / threads) + _STRAGGLING * (threads > 1) for count in counts)
    return sum(each / count for each, count in zip(rounds, counts, strict=True)) / len(counts)


def _starves(estimate: Estimate, threads: int) -> bool:
    return busiest_share(estimate.tasks, threads) * threads > _STARVING


def predicted_cycles(problem: Problem, plan: Plan, machine: Machine, threads: int) -> float:
    """The time of the busiest thread, or infinity for a plan that must not be used."""
    estimate = ALGORITHMS[plan.algorithm].estimate(problem, machine, plan.knobs)
    return sum(weighted_cycles(estimate, machine, threads).values()) if estimate else math.inf


def weighted_cycles(estimate: Estimate, machine: Machine, threads: int, cpu: str = "") -> dict[str, float]:
    """Of the busiest thread, by cause, on the named CPU or else this one."""
    weights = weights_for(machine.isa, cpu or cpu_name()).get(estimate.model, {})
    share = busiest_share(estimate.tasks, threads)
    return {cause: cycles * weights.get(cause, 1.0) * share for cause, cycles in estimate.cycles.items()}


def _search(algorithm: Algorithm[Any], problem: Problem, machine: Machine, threads: int) -> KnobSearch:
    return KnobSearch(
        algorithm.name,
        algorithm.choices(problem, machine, threads),
        algorithm.timed,
        lambda plan: predicted_cycles(problem, plan, machine, threads),
    )


@functools.lru_cache(256)
def _rough_plans(algorithm: Algorithm[Any], problem: Problem, machine: Machine, threads: int) -> list[Plan]:
    return _search(algorithm, problem, machine, threads).rough()


@functools.lru_cache(256)
def best_plan_of(algorithm: Algorithm[Any], problem: Problem, machine: Machine, threads: int) -> Plan:
    subject = (algorithm, problem, machine, threads)
    return _search(*subject).bred(_rough_plans(*subject))


def families_of(family: str) -> tuple[str, ...]:
    return ("direct", "winograd") if family == "auto" else (family,)


def shared_plan(kind: Problem, machine: Machine, threads: int, family: str = "auto") -> Plan | None:
    """The best on the algorithms' menus, or None if the class needs a search."""
    able = [
        algorithm
        for algorithm in algorithms_for(kind)
        if algorithm.family in families_of(family) and not algorithm.declines(kind, machine)
    ]
    offered = [Plan.of(each.name, knobs) for each in able for knobs in each.menu(kind, machine, threads)]
    cycles = {plan: predicted_cycles(kind, plan, machine, threads) for plan in offered}
    usable = [plan for plan in offered if cycles[plan] < math.inf]
    return min(usable, key=cycles.__getitem__, default=None)


def compiled_for(kind: Problem, plan: Plan, machine: Machine) -> Problem:
    """With the plan and the machine, this identifies a kernel's code."""
    general: Problem = ALGORITHMS[plan.algorithm].generalized(kind, machine, plan.knobs)
    return general


@functools.lru_cache(256)
def default_plan(problem: Problem, machine: Machine, threads: int, family: str = "auto") -> Plan:
    """The plan with the lowest prediction. Raises ValueError, with the reasons, if there is none."""
    wanted = [algorithm for algorithm in algorithms_for(problem) if algorithm.family in families_of(family)]
    refusals = {algorithm: algorithm.declines(problem, machine) for algorithm in wanted}
    predicted = functools.partial(predicted_cycles, problem, machine=machine, threads=threads)
    rough = {
        each: min(map(predicted, _rough_plans(each, problem, machine, threads)))
        for each in wanted
        if not refusals[each]
    }
    lowest = min(rough.values(), default=math.inf)
    if lowest == math.inf:
        reasons = "; ".join(dict.fromkeys(filter(None, refusals.values())))
        fallback = "no plan is small and exact enough" if rough else "it has no such kernel"
        raise ValueError(f"algorithm={family!r} cannot serve this call: {reasons or fallback}")
    near = (each for each in rough if rough[each] <= _BRED_WITHIN * lowest)
    return min((best_plan_of(each, problem, machine, threads) for each in near), key=predicted)


def guided_plan(kind: Problem, tuned: Plan, machine: Machine, threads: int, family: str) -> Plan:
    """A class's plan from one that was timed at one of its sizes, or a size's plan from that of its class.

    Timings outrank the estimate, so knobs move only for a clear gain: those that were fitted to that size,
    or any if threads would starve.
    """
    algorithm = ALGORITHMS[tuned.algorithm]
    if algorithm.declines(kind, machine):
        return default_plan(kind, machine, threads, family)
    search, wanted = _search(algorithm, kind, machine, threads), tuned.knobs
    nearest = {
        knob: min(values, key=lambda value: abs(value - wanted[knob]))
        for knob, values in search.choices.items()
    }
    kept, counts = (
        Plan.of(tuned.algorithm, nearest),
        [knob for knob in algorithm.derivable if knob in nearest],
    )
    if any(wanted[knob] == DERIVED for knob in counts):  # a menu's plan, whose counts the cost model fills in
        kept = search.descend(kept, counts)
    estimate = algorithm.estimate(kind, machine, kept.knobs)
    movable = search.free if estimate and _starves(estimate, threads) else algorithm.fitted
    refitted = search.descend(kept, [knob for knob in movable if knob in nearest])
    plan = refitted if search.predicted(refitted) < _CLEAR_GAIN * search.predicted(kept) else kept
    usable = search.predicted(plan) < math.inf and keeps_busy(kind, plan, machine, threads)
    return plan if usable else default_plan(kind, machine, threads, family)


def completed(problem: Problem, plan: Plan, machine: Machine, threads: int) -> Plan:
    """A stored plan, with the first value of each knob that its algorithm has gained since."""
    algorithm = ALGORITHMS.get(plan.algorithm)
    if algorithm is None or algorithm not in algorithms_for(problem) or algorithm.declines(problem, machine):
        return plan
    choices = algorithm.choices(problem, machine, max(threads, 1))
    return Plan.of(plan.algorithm, {knob: values[0] for knob, values in choices.items()} | plan.knobs)


def objection(problem: Problem, plan: Plan, machine: Machine, threads: int) -> str | None:
    """Why a plan from a record cannot be built for this problem, or None if it can."""
    algorithm = ALGORITHMS.get(plan.algorithm)
    if algorithm is None or algorithm not in algorithms_for(problem):
        return f"this release has no algorithm {plan.algorithm!r:.40} for {problem.op}"
    if reason := algorithm.declines(problem, machine):
        return f"{plan.algorithm} declines its problem: {reason}"
    choices, knobs = algorithm.choices(problem, machine, max(threads, 1)), plan.knobs
    if strange := sorted(knobs.keys() ^ choices.keys()):
        fault = "has the unknown" if strange[0] in knobs else "lacks the"
        return f"its {plan.algorithm} plan {fault} knob {strange[0]!r:.40}"
    if strange := [knob for knob in knobs if knobs[knob] not in choices[knob]]:
        return f"{plan.algorithm} does not take {strange[0]}={knobs[strange[0]]!r:.40} here"
    return None if algorithm.estimate(problem, machine, knobs) else "its plan is too large or too inexact"


def keeps_busy(problem: Problem, plan: Plan, machine: Machine, threads: int) -> bool:
    """Whether a plan that may have been timed on fewer threads has tasks enough for these."""
    estimate = ALGORITHMS[plan.algorithm].estimate(problem, machine, plan.knobs)
    assert estimate
    if not _starves(estimate, threads):
        return True
    default = default_plan(problem, machine, threads)
    return predicted_cycles(problem, plan, machine, threads) < _STARVING * predicted_cycles(
        problem, default, machine, threads
    )


def suits(problem: Problem, plan: Plan, machine: Machine, threads: int) -> bool:
    return not objection(problem, plan, machine, threads) and keeps_busy(problem, plan, machine, threads)
