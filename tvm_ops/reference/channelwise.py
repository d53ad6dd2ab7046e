"""Channel sums, reordering and local response normalisation by their definitions, in float64."""

import numpy as np

from tvm_ops.problem.channelwise import ChannelSum, Channelwise, ItemSum, Lrn
from tvm_ops.reference.base import Arrays, evaluate


@evaluate.register
def channelwise(problem: Channelwise, inputs: Arrays) -> tuple[np.ndarray, ...]:
    if "int" in problem.dtype:
        return (inputs[0],)
    x = inputs[-1].astype(np.float64)
    if isinstance(problem, ItemSum):
        with np.errstate(all="ignore"):
            return (x.sum(axis=(2, 3, 4), keepdims=True) / problem.divisor,)
    if isinstance(problem, ChannelSum):
        return (x.sum(axis=(0, 2, 3, 4)),)
    if not isinstance(problem, Lrn):
        return (x,)
    with np.errstate(all="ignore"):
        base = problem.bias + problem.alpha * _window_sums(x * x, problem.before, problem.after)
        if not problem.backward:
            return (x * base**-problem.beta,)
        scaled = inputs[0].astype(np.float64) * base**-problem.beta
        shared = _window_sums(scaled * x / base, problem.after, problem.before)
        return (scaled - 2 * problem.alpha * problem.beta * x * shared,)


def _window_sums(values: np.ndarray, before: int, after: int) -> np.ndarray:
    channels = range(values.shape[1])
    return np.stack([values[:, max(0, c - before) : c + after + 1].sum(axis=1) for c in channels], axis=1)
