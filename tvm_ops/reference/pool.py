"""Pooling by its definition, one tap at a time, in float64."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from tvm_ops.problem.pool import AdaptivePool, Pool, Pooling
from tvm_ops.reference.base import Arrays, Sample, definition, make_inputs, random_array, sample, spread


@definition
def _pool(problem: Pooling, inputs: Arrays) -> tuple[np.ndarray, ...]:
    rows = [array.reshape(problem.batch, problem.channels, -1) for array in inputs]
    results = (_backward(problem, *rows),) if problem.backward else _forward(problem, *rows)
    return tuple(result.reshape(out.shape) for result, out in zip(results, problem.outputs, strict=False))


@sample.register
def _some_channels(problem: Pooling, inputs: Arrays) -> tuple[Sample, ...]:
    picked = (slice(None), spread(problem.channels, 6))
    fewer = dataclasses.replace(problem, channels=len(picked[1]))
    return tuple((picked, values) for values in _pool(fewer, [array[picked] for array in inputs]))


@make_inputs.register
def _inputs(problem: Pooling, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    """Indices point at a random tap of each window, which is quicker than finding maxima."""
    rng = np.random.default_rng(seed)
    arrays = [random_array(each, rng, small_integers) for each in problem.inputs if each.name != "indices"]
    if not (problem.backward and problem.indices):
        return arrays
    flat, empty = np.zeros(problem.y.shape, np.int64), np.zeros(problem.sizes[1], bool)
    for axis, (cells, size) in enumerate(zip(_axis_cells(problem), problem.sizes[0], strict=True)):
        inside = (cells >= 0) & (cells < size)
        along = (-1, *[1] * (2 - axis))
        taps = rng.integers(0, 1 << 15, flat.shape, np.int32) % np.maximum(1, inside.sum(0)).reshape(along)
        windows = np.arange(cells.shape[1]).reshape(along)
        flat = flat * size + cells[inside.argmax(0).reshape(along) + taps, windows]
        empty |= ~inside.any(0).reshape(along)
    return [*arrays, np.where(empty, -1, flat)]


def _axis_cells(problem: Pooling) -> list[np.ndarray]:
    """For each axis, the cell under each tap (rows) of each window (columns). It may lie outside x."""
    if isinstance(problem, Pool):
        return [
            np.add.outer(np.arange(axis.kernel) * axis.dilation, np.arange(axis.out) * axis.stride)
            - axis.before
            for axis in problem.axes
        ]
    assert isinstance(problem, AdaptivePool)
    found = []
    for size, out in zip(problem.size, problem.out, strict=True):
        start, stop = np.arange(out) * size // out, -(-np.arange(1, out + 1) * size // out)
        cells = start + np.arange((stop - start).max())[:, None]
        found.append(np.where(cells < stop, cells, -1))
    return found


def _taps(problem: Pooling) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each tap in C order, the flat windows in which it lies inside x, and its flat cell in each."""
    size, out = problem.sizes
    for cells in itertools.product(*_axis_cells(problem)):
        windows = [
            np.flatnonzero((row >= 0) & (row < extent)) for row, extent in zip(cells, size, strict=True)
        ]
        inside = [row[chosen] for row, chosen in zip(cells, windows, strict=True)]
        yield (
            np.ravel_multi_index(np.ix_(*windows), out).ravel(),
            np.ravel_multi_index(np.ix_(*inside), size).ravel(),
        )


def _divisors(problem: Pooling) -> np.ndarray | int:
    bounds = [(0, size) for size in problem.sizes[0]]
    if isinstance(problem, Pool) and problem.divisor is not None:
        return problem.divisor
    if isinstance(problem, Pool) and problem.counted_after is not None:
        pairs = zip(problem.axes, problem.counted_after, strict=True)
        bounds = [(-axis.before, axis.size + after) for axis, after in pairs]
    depth, height, width = (
        ((cells >= low) & (cells < high)).sum(axis=0)
        for cells, (low, high) in zip(_axis_cells(problem), bounds, strict=True)
    )
    return np.maximum(1, np.einsum("d,h,w->dhw", depth, height, width)).ravel()


def _sums(problem: Pooling, x: np.ndarray) -> np.ndarray:
    total = np.zeros((*x.shape[:2], math.prod(problem.sizes[1])))
    for windows, cells in _taps(problem):
        total[..., windows] += x[..., cells]
    return total


def _forward(problem: Pooling, x: np.ndarray) -> tuple[np.ndarray, ...]:
    if problem.kind == "avg":
        return (_sums(problem, x) / _divisors(problem),)
    if problem.kind == "lp":
        assert isinstance(problem, Pool) and problem.power
        return (_sums(problem, np.abs(x) ** problem.power) ** (1 / problem.power),)
    best = np.full((*x.shape[:2], math.prod(problem.sizes[1])), -np.inf)
    where = np.full(best.shape, -1, np.int64)
    for windows, cells in _taps(problem):
        value = x[..., cells]
        wins = (value > best[..., windows]) | np.isnan(value) | (where[..., windows] < 0)
        best[..., windows] = np.where(wins, value, best[..., windows])
        where[..., windows] = np.where(wins, cells, where[..., windows])
    return best, where


def _backward(problem: Pooling, grad_y: np.ndarray, *saved: np.ndarray) -> np.ndarray:
    grad_x = np.zeros((*grad_y.shape[:2], math.prod(problem.sizes[0])))
    if problem.kind == "avg":
        grad_y = grad_y / _divisors(problem)
    else:
        result = saved[0] if problem.indices else _forward(problem, saved[0])[-1]
    for windows, cells in _taps(problem):
        share = grad_y[..., windows]
        if problem.kind == "max":
            share = np.where(result[..., windows] == cells, share, 0)
        elif problem.kind == "lp":
            assert isinstance(problem, Pool) and problem.power
            x, norm = saved[0][..., cells], result[..., windows]
            slope = np.sign(x) * (np.abs(x) / norm) ** (problem.power - 1)
            share = np.where((x == 0) | (norm == 0), 0, share * slope)
        np.add.at(np.moveaxis(grad_x, -1, 0), cells, np.moveaxis(share, -1, 0))
    return grad_x
