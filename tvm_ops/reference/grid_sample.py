"""Sampling by a grid, one tap at a time."""

import itertools
from collections.abc import Iterator

import numpy as np

from tvm_ops.problem.grid_sample import CUBIC_COEFFICIENT, FARTHEST, GridSample
from tvm_ops.reference.base import Arrays, definition
from tvm_ops.reference.resize import cubic_weight


def _reflected(cell: np.ndarray, size: int, align_corners: bool) -> np.ndarray:
    """At the centres of the outer cells, or at their edges."""
    period = np.array([*range(size), *range(size - 1 - align_corners, align_corners - 1, -1)])
    return np.asarray(period[cell % len(period)])


def _taps(problem: GridSample, coordinate: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Of one axis: each tap's cell, its weight, and whether it counts."""
    shifted = coordinate.astype(np.float32) + 1
    at = shifted / 2 * (size - 1) if problem.align_corners else (shifted * size - 1) / 2
    at = np.nan_to_num(at.astype(np.float64), nan=np.inf).clip(-FARTHEST - size, FARTHEST + size)
    at = np.rint(at) if problem.mode == "nearest" else at
    for step in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[problem.mode]:
        cell = np.floor(at).astype(np.int64) + step
        distance = np.abs(at - cell)
        weight = cubic_weight(distance, CUBIC_COEFFICIENT) if problem.mode == "cubic" else 1 - distance
        cell = _reflected(cell, size, problem.align_corners) if problem.padding == "reflection" else cell
        inside = cell.clip(0, size - 1)
        yield inside, weight, (inside == cell) | (problem.padding != "zeros")


@definition
def _grid_sample(problem: GridSample, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x, grid = inputs
    x = np.moveaxis(x, 1, -1).squeeze(tuple(range(1, 4 - problem.rank)))
    axes = [_taps(problem, grid[:, -axis], x.shape[axis]) for axis in range(1, problem.rank + 1)]
    items, y = np.arange(problem.batch).reshape(-1, 1, 1, 1), np.zeros(())
    for corner in itertools.product(*axes):
        cells, weights, counts = zip(*corner, strict=True)
        y = y + np.where(np.all(counts, 0)[..., None], x[(items, *cells)] * np.prod(weights, 0)[..., None], 0)
    return (np.moveaxis(y, -1, 1),)
