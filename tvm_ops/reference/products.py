"""Batched products and attention, on whole matrices."""

import numpy as np

from tvm_ops.problem.products import Attention, BatchedProduct, Placement
from tvm_ops.reference.base import Arrays, definition, make_inputs, random_array


def _matrices(array: np.ndarray, placement: Placement, *shape: int) -> np.ndarray:
    start, *strides = placement
    steps = zip(strides, np.indices(shape, sparse=True), strict=True)
    return array[start + sum(stride * places for stride, places in steps)]


@definition
def _batched_product(problem: BatchedProduct, inputs: Arrays) -> tuple[np.ndarray, ...]:
    a = _matrices(inputs[0], problem.a, *problem.batch, problem.rows, problem.depth)
    return (a @ _matrices(inputs[1], problem.b, *problem.batch, problem.depth, problem.columns),)


@definition
def _attention(problem: Attention, inputs: Arrays) -> tuple[np.ndarray, ...]:
    arrays = {operand.name: array for operand, array in zip(problem.inputs, inputs, strict=True)}
    queries, keys = problem.queries, problem.keys

    def read(name: str, rows: int, columns: int) -> np.ndarray:
        return _matrices(arrays[name], getattr(problem, name), *problem.matrices, rows, columns)

    def filled(scores: np.ndarray, hidden: np.ndarray, fill: float) -> np.ndarray:
        return np.where(hidden, fill if problem.replaces else scores + fill, scores)

    scores = read("q", queries, problem.width) @ read("k", keys, problem.width).mT * problem.scale
    if problem.cap:
        scores = problem.cap * np.tanh(scores / problem.cap)
    if problem.bias:
        scores += read("bias", queries, keys)
    if problem.mask and problem.mask_kind == "added":
        scores += read("mask", queries, keys)
    elif problem.mask and problem.mask_kind == "regions":
        scores = filled(scores, read("mask", queries, 1) != read("mask", 1, keys), problem.fill)
    elif problem.mask:
        hidden = (read("mask", queries, keys) == 0) == (problem.mask_kind == "keeps")
        scores = filled(scores, hidden, problem.fill)
    if problem.band:
        ahead = np.arange(keys) - np.arange(queries)[:, None]
        scores = filled(scores, (ahead < -problem.band[0]) | (ahead > problem.band[1]), -np.inf)
    largest = scores.max(-1, keepdims=True)
    powers = np.exp(scores - largest)
    weights = np.where(problem.safe & np.isneginf(largest), 0, powers / powers.sum(-1, keepdims=True))
    return (np.moveaxis(weights @ read("v", keys, problem.value_width), -2, len(problem.batch)),)


@make_inputs.register
def _attention_inputs(problem: Attention, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    """A mask of few values, so that it hides some keys and not others."""
    rng = np.random.default_rng(seed)
    inputs = [random_array(operand, rng, small_integers) for operand in problem.inputs]
    if problem.mask and problem.mask_kind != "added":
        inputs[-1] = rng.integers(0, 3, inputs[-1].shape).astype(inputs[-1].dtype)
    return inputs
