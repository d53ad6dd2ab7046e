"""Operators that only move values, by NumPy's indexing."""

import numpy as np

from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.rows import GatherRows, ScatterRows
from tvm_ops.reference.base import Arrays, definition, make_inputs, random_array

_REDUCERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@definition
def _reorder(problem: Reorder, inputs: Arrays) -> tuple[np.ndarray, ...]:
    return (inputs[0],)


@definition
def _concat(problem: Concat, inputs: Arrays) -> tuple[np.ndarray, ...]:
    if problem.backward:
        return tuple(np.split(inputs[0], np.cumsum(problem.channels)[:-1], axis=1))
    return (np.concatenate(inputs, axis=1),)


@definition
def _strided_copy(problem: StridedCopy, inputs: Arrays) -> tuple[np.ndarray, ...]:
    offsets = problem.start + np.tensordot(problem.strides, np.indices(problem.shape), 1)
    return (inputs[0][offsets],)


@definition
def _pad(problem: Pad, inputs: Arrays) -> tuple[np.ndarray, ...]:
    axes = list(zip(problem.shape, problem.out, problem.before, strict=True))
    widths = [(max(before, 0), max(out - before - size, 0)) for size, out, before in axes]
    options = {"mode": problem.mode} | (
        {"constant_values": problem.value} if problem.mode == "constant" else {}
    )
    padded = np.pad(inputs[0], widths, **options)  # type: ignore[call-overload]
    return (padded[tuple(slice(max(-before, 0), max(-before, 0) + out) for _, out, before in axes)],)


@definition
def _gather_rows(problem: GatherRows, inputs: Arrays) -> tuple[np.ndarray, ...]:
    x, indices = inputs
    inside = (indices >= 0) & (indices < problem.rows)
    return (np.where(inside[:, None], x.take(indices, 1, mode="clip"), x.dtype.type(0)),)


@make_inputs.register
def _rows_and_indices(problem: GatherRows, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    """Some indices are out of range."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(-2, problem.rows + 2, problem.count, np.int32)
    return [random_array(problem.inputs[0], rng, small_integers), indices]


@definition
def _scatter_rows(problem: ScatterRows, inputs: Arrays) -> tuple[np.ndarray, ...]:
    indices, updates, *x = inputs
    y = x[0].copy() if x else np.zeros((problem.rows, problem.width), updates.dtype)
    inside = (indices >= 0) & (indices < problem.rows)
    indices, updates = indices[inside], updates[inside]
    if problem.reduction == "none":
        rows, last = np.unique(indices[::-1], return_index=True)
        y[rows] = updates[::-1][last]
    else:
        _REDUCERS[problem.reduction].at(y, indices, updates)
    return (y,)


@make_inputs.register
def _scatter_inputs(problem: ScatterRows, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    """Some indices are out of range."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(-2, problem.rows + 2, problem.count).astype(problem.index_dtype)
    return [indices, *(random_array(operand, rng, small_integers) for operand in problem.inputs[1:])]
