"""Inputs of a convolution whose values differ widely in size, and the bound of each result's own window."""

import itertools

import numpy as np

from tvm_ops import reference
from tvm_ops.problem.conv import WINDOW_BOUND
from tvm_ops.problem.fusion import Epilogue


def _box(shape, rng):
    """Of some cells, in every item and channel."""
    ends = (sorted(rng.choice(size + 1, 2, replace=False)) for size in shape[2:])
    return (..., *(slice(*pair) for pair in ends))


def _cell(array, rng):
    return tuple(rng.integers(array.shape))


def spike(source, weight, rng):
    source[_cell(source, rng)] = -min(10 ** rng.uniform(2, 9), 6e4 if source.dtype == "float16" else np.inf)


def faint_box(source, weight, rng):
    """The worst case: all else in a tile is as large as its largest."""
    source[...] = np.sign(source)
    source[_box(source.shape, rng)] *= source.dtype.type(10 ** -rng.uniform(1, 4))


def faint_box_and_few_weights(source, weight, rng):
    faint_box(source, weight, rng)
    weight[rng.random(weight.shape) > 0.1] *= weight.dtype.type(1e-3)


def zeros_around(source, weight, rng):
    outside = np.ones(source.shape, bool)
    outside[_box(source.shape, rng)] = False
    source[outside] = 0


def poisoned_source(source, weight, rng):
    source[_cell(source, rng)] = rng.choice([np.nan, np.inf, -np.inf])


def poisoned_weight(source, weight, rng):
    poisoned_source(weight, source, rng)


def counting(source, weight, rng):
    source[...], weight[...] = source > 0, rng.integers(-2, 3, weight.shape)


POISONS = (poisoned_source, poisoned_weight)
EDITS = (spike, faint_box, faint_box_and_few_weights, zeros_around, counting, *POISONS)


def edits_for(problem):
    """Those after which the right result is plain."""
    epilogue = problem.epilogue
    if "int" in problem.source.dtype or "int" in problem.outputs[0].dtype:
        return ()
    if epilogue.activation and epilogue.activation.kind != "relu":
        return ()
    return POISONS if problem.contraction == "weights" or problem.prologue.parts else EDITS


def edited(problem, edit, seed=0):
    inputs = reference.make_inputs(problem, seed)
    edit(*inputs[:2], np.random.default_rng(seed))
    return inputs


def largest_in_windows(problem, source):
    """For each result, over the channels of its group."""
    sizes = np.abs(source.astype(np.float64)).reshape(problem.batch, problem.groups, -1, *source.shape[2:])
    largest = sizes.max(axis=2)
    for number, axis in enumerate(problem.axes, 2):
        cells = np.moveaxis(largest, number, 0)
        found = np.zeros((problem.target.shape[number], *cells.shape[1:]))
        for out, tap in itertools.product(range(axis.out), range(axis.kernel)):
            if 0 <= (cell := out * axis.stride + tap * axis.dilation - axis.before) < axis.size:
                read, written = (cell, out) if problem.contraction == "forward" else (out, cell)
                found[written] = np.maximum(found[written], cells[read])
        largest = np.moveaxis(found, 0, number)
    return largest.repeat(problem.target.shape[1] // problem.groups, axis=1)


def weights_of_windows(problem, weight):
    """For each result, the sum of its weights' magnitudes, with those that meet the padding."""
    sizes = np.abs(weight.astype(np.float64)).reshape(problem.groups, -1, *weight.shape[1:])
    sizes = sizes.sum(axis=2 if problem.contraction == "forward" else 1).reshape(-1, *weight.shape[2:])
    for axis, count in zip(problem.axes, problem.target.shape[2:], strict=True):
        shifts = np.add.outer(-np.arange(axis.kernel) * axis.dilation, np.arange(count) + axis.before)
        meets = (shifts % axis.stride == 0) | (problem.contraction == "forward")
        sizes = np.tensordot(sizes, meets, (1, 0))
    return sizes


def share_of_bound(problem, inputs, result):
    """The worst error over what its window allows."""
    want, weights = reference.evaluate(problem, inputs)[0], weights_of_windows(problem, inputs[1])
    allowed = WINDOW_BOUND * weights * largest_in_windows(problem, inputs[0])
    named = {operand.name: array for operand, array in zip(problem.inputs, inputs, strict=True)}
    if problem.epilogue.scaled:
        allowed *= np.abs(named["scale"]).reshape(-1, 1, 1, 1)
    if problem.epilogue.activation:
        allowed *= max(1, abs(problem.epilogue.activation.alpha))
    if problem.epilogue.residual:  # whose sum with the bias is rounded
        allowed += 1e-6 * (np.abs(named["residual"]) + 1)
    step = {"bfloat16": 2**-8, "float16": 2**-11}.get(problem.target.dtype, 2**-22)
    allowed += step * (np.abs(want) + 2**-14 * (problem.target.dtype == "float16"))
    in_range = np.abs(want) < (6e4 if problem.target.dtype == "float16" else np.inf)
    error = np.abs(result.astype(np.float64) - want)[in_range]
    return (error / np.maximum(allowed[in_range], 1e-300)).max(initial=0)


def assert_right(problem, edit, inputs, outputs):
    if edit in POISONS:
        return reference.assert_matches(problem, inputs, outputs)
    if edit is counting and problem.epilogue == Epilogue():
        return reference.assert_matches(problem, inputs, outputs, exact=True)
    share = share_of_bound(problem, inputs, outputs[0])
    assert share <= 1, f"an error is {share:.3g} times its window's bound"
