"""Searches one problem's plans, a batch of trials at a time, when there is time for only a few.

A model's best few plans are near copies of each other, and a trial of each teaches little. So the
model's error in log time is taken to be a sum of independent parts: one for the algorithm and one
for each knob's value. Measurements pin those parts down, and the next trial is the plan that could
plausibly be the fastest: the lowest expectation less its uncertainty.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from tvm_ops.problem.plan import Plan
from tvm_ops.tuning.learning import ResidualModel
from tvm_ops.tuning.trials import Trials

_CONSIDERED = 200  # plans scored for each batch
# Standard deviations, in log time.
_UNITS_ERROR = 30.0  # predictions are not in seconds
_ALGORITHM_ERROR = 0.25
_LEAST_KNOB_ERROR, _MOST_KNOB_ERROR = 0.05, 0.12
_ERROR_PER_SENSITIVITY = 0.4  # a knob that moves the prediction further is mispredicted by more
_NOISE = 0.04
_EXPLORATION = 1.2


def search(trials: Trials, model: ResidualModel) -> None:
    while batch := _next_batch(trials, model):
        trials.run(batch)


def _next_batch(trials: Trials, model: ResidualModel) -> list[Plan]:
    if not (count := trials.next_batch_size()):
        return []
    space, first = trials.space, [] if trials.tried else [trials.incumbent]
    measured = {plan: math.log(trials.timings[plan].cost) for plan in trials.ranked()}
    known = [*measured, *first]
    untried = space.without_duplicates(space.around(known[:2]), [*trials.tried, *first])
    plans, allowed = list(dict.fromkeys([*known, space.default, *untried[:_CONSIDERED]])), set(untried)
    expected = model.expected(space.problem, space.machine, space.threads, plans)
    return choose(
        expected,
        measured,
        first,
        count,
        lambda plan: plan in allowed and space.suits(plan),
        space.sensitivity,
    )


def choose(
    expected: Mapping[Plan, float],
    measured: Mapping[Plan, float],
    chosen: list[Plan],
    count: int,
    allowed: Callable[[Plan], bool],
    sensitivity: Callable[[str, str], float],
) -> list[Plan]:
    """Fills `chosen` to `count`. `expected` has predicted log times, also of those measured or chosen."""
    plans = list(expected)
    mean, covariance = np.array(list(expected.values())), _prior_covariance(plans, cache(sensitivity))

    def observe(plan: Plan) -> None:
        # A plan that is only chosen leaves the expectations as they are, but will remove uncertainty.
        at = plans.index(plan)
        gain = covariance[at] / (covariance[at, at] + _NOISE**2)
        mean[:] += gain * (measured.get(plan, mean[at]) - mean[at])
        covariance[:] -= np.outer(gain, covariance[at])

    chosen = list(chosen)
    for plan in (*measured, *chosen):
        observe(plan)
    while len(chosen) < count:
        lower_bounds = mean - _EXPLORATION * np.sqrt(covariance.diagonal().clip(0))
        ranked = (plans[at] for at in np.argsort(lower_bounds, kind="stable"))
        best = next((plan for plan in ranked if plan not in (*measured, *chosen) and allowed(plan)), None)
        if best is None:
            break
        chosen.append(best)
        observe(best)
    return chosen


def _prior_covariance(plans: list[Plan], sensitivity: Callable[[str, str], float]) -> np.ndarray:
    sharing: dict[tuple, list[int]] = {}
    for at, plan in enumerate(plans):
        for setting in (None, *plan.settings):
            sharing.setdefault((plan.algorithm, setting), []).append(at)
    covariance = np.full((len(plans), len(plans)), _UNITS_ERROR**2)
    for (algorithm, setting), members in sharing.items():
        error = _ALGORITHM_ERROR
        if setting:
            error = min(
                _LEAST_KNOB_ERROR + _ERROR_PER_SENSITIVITY * sensitivity(algorithm, setting[0]),
                _MOST_KNOB_ERROR,
            )
        covariance[np.ix_(members, members)] += error**2
    return covariance
