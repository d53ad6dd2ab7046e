"""Resampling by tables, a tap at a time."""

import numpy as np

from tvm_ops.problem.resample import MinMax, Resample, ResampleLabels, Tabulated, Take
from tvm_ops.reference.base import Arrays, definition, make_inputs, random_array


def _blended(x: np.ndarray, tables: Arrays) -> np.ndarray:
    found = x
    for axis, (cells, weights) in enumerate(zip(tables[::2], tables[1::2], strict=True), 1):
        rows = np.moveaxis(found, axis, -1)
        total = np.zeros((*rows.shape[:-1], len(cells)))
        for tap in range(cells.shape[1]):
            total += rows[..., cells[:, tap]] * weights[:, tap]
        found = np.moveaxis(total, -1, axis)
    return found


@definition
def _take(problem: Take, inputs: Arrays) -> tuple[np.ndarray, ...]:
    ending_in_zero, (d, h, w) = np.pad(inputs[0], [(0, 0), (0, 1), (0, 1), (0, 1)]), np.ix_(*inputs[1:])
    return (ending_in_zero[:, d, h, w],)


@definition
def _resample(problem: Resample, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x, *tables, limits = inputs
    return (np.clip(_blended(x, tables), limits[..., 0, None, None], limits[..., 1, None, None]),)


@definition
def _labels(problem: ResampleLabels, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x, *tables, labels = inputs
    logits = _blended(x, tables)
    if not problem.regions:
        return (labels[logits.argmax(0)].astype(problem.dtype),)
    found = np.zeros(problem.out, problem.dtype)
    for label, region in zip(labels, logits > 0, strict=True):
        found[region] = label
    return (found,)


@definition
def _min_max(problem: MinMax, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x = inputs[0]
    return (np.stack([np.fmin.reduce(x, 1, initial=np.inf), np.fmax.reduce(x, 1, initial=-np.inf)], 1),)


@make_inputs.register
def _inputs(problem: Tabulated, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    """Labels come from small integers, whose sums are exact and often tie."""
    rng, sizes = np.random.default_rng(seed), dict(zip("dhw", problem.size, strict=True))
    found = []
    for operand in problem.inputs:
        array = random_array(operand, rng, small_integers or isinstance(problem, ResampleLabels))
        if operand.name.startswith("cells"):
            least = -1 if isinstance(problem, Take) else 0
            array = rng.integers(least, sizes[operand.name[-1]], operand.shape, np.int32)
        elif operand.name == "labels":
            array = rng.integers(0, 256, operand.shape, np.int32)
        elif operand.name == "limits":
            array = np.abs(array) * np.array([-9, 9], operand.dtype)
        found.append(array)
    return found
