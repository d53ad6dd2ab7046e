"""Concatenation along the channels, and its gradient."""

import functools
import itertools
import math
import operator

from tvm_ops.kernels.stages.markers import Expr, Tensor, all_of, only_if, put, stage
from tvm_ops.kernels.stages.views import flat
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.sizes import ceil_div, round_up


def concat(
    problem: Concat, lanes: int, task_positions: int, stream: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The operands, and a result stage that copies all the parts of one position before the next."""
    parts, whole = [flat(part) for part in problem.parts], flat(problem.whole)
    positions, starts = problem.batch * math.prod(problem.size), [0, *itertools.accumulate(problem.channels)]

    def copy(task: Expr, step: Expr, channel: Expr) -> Expr:
        position, puts = task * task_positions + step, []
        for part, start, count in zip(parts, starts, problem.channels, strict=False):
            own, joined = part[position * count + channel], whole[position * starts[-1] + start + channel]
            target, source = (own, joined) if problem.backward else (joined, own)
            puts.append(put(target, source, all_of(channel < count), stream))
        return only_if(position < positions, functools.reduce(operator.add, puts))

    shape = (ceil_div(positions, task_positions), task_positions, round_up(max(problem.channels), lanes))
    return [whole, *parts] if problem.backward else [*parts, whole], [stage("copies", shape, copy)]
