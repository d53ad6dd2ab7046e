"""Searches one problem's plans, a batch of trials at a time."""

import math
from collections.abc import Collection, Mapping

from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import selection
from tvm_ops.tuning.learning import ResidualModel
from tvm_ops.tuning.space import SearchSpace
from tvm_ops.tuning.trials import Trials

_CONSIDERED = 200  # plans scored for each batch


def search(trials: Trials, model: ResidualModel) -> None:
    while count := trials.next_batch_size():
        measured = {plan: math.log(trials.timings[plan].cost) for plan in trials.ranked()}
        first = [] if trials.tried else [trials.incumbent]
        if not (batch := next_batch(trials.space, model, measured, trials.tried, first, count)):
            break
        trials.run(batch)


def next_batch(
    space: SearchSpace,
    model: ResidualModel,
    measured: Mapping[Plan, float],
    tried: Collection[Plan],
    first: list[Plan],
    count: int,
) -> list[Plan]:
    """Begins with `first`. `measured` has log times, the fastest first."""
    known = [*measured, *first]
    untried = space.without_duplicates(space.around(known[:2]), [*tried, *first])
    plans = list(dict.fromkeys([*known, space.default, *untried[:_CONSIDERED]]))
    expected = model.expected(space.problem, space.machine, space.threads, plans)
    allowed = set(untried)
    return selection.choose(
        expected,
        measured,
        first,
        count,
        lambda plan: plan in allowed and space.suits(plan),
        space.sensitivity,
    )
