"""A window's step of a weighted mean. The cells that it leaves alone are NaN, as blank memory is."""

import numpy as np

from tvm_ops.problem.window_mean import WindowMean
from tvm_ops.reference.base import Arrays, definition, make_inputs, random_array


@definition
def _window_mean(problem: WindowMean, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x, weights, (starts, flips), old_means, old_totals = inputs
    x = np.flip(x, tuple(np.flatnonzero(flips) + 1))
    cells = [np.arange(length) + start for length, start in zip(problem.patch, starts, strict=True)]
    inside = [(at >= 0) & (at < size) for at, size in zip(cells, problem.size, strict=True)]
    own, target = np.ix_(*inside), np.ix_(*(at[kept] for at, kept in zip(cells, inside, strict=True)))
    means, totals = (np.full(each.shape, np.nan) for each in problem.outputs)
    before = old_totals[target]
    totals[target] = before + weights[own]
    sums = np.where(before > 0, old_means[:, *target], 0) * before + x[:, *own] * weights[own]
    means[:, *target] = sums / totals[target]
    return means, totals


@make_inputs.register
def _inputs(problem: WindowMean, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    """The place follows the sizes too, so that one seed tries many."""
    rng = np.random.default_rng([seed, *problem.extents])
    x, weights, _, means, totals = (random_array(each, rng, small_integers) for each in problem.inputs)
    starts = [
        rng.integers(1 - patch, size) // 2 for patch, size in zip(problem.patch, problem.size, strict=True)
    ]
    place = np.array([starts, rng.integers(0, 2, 3)], np.int32)
    means[:, totals <= 0] = np.nan
    return [x, np.abs(weights) + np.float32(0.125), place, means, np.maximum(totals, 0)]
