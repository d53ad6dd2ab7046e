"""Searches one problem's plans, a batch of trials at a time."""

import math

from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import selection
from tvm_ops.tuning.learning import ResidualModel
from tvm_ops.tuning.trials import Trials

_CONSIDERED = 200  # plans scored for each batch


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
    return selection.choose(
        expected,
        measured,
        first,
        count,
        lambda plan: plan in allowed and space.suits(plan),
        space.sensitivity,
    )
