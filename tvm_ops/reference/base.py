"""What the reference offers for any problem. Each type of problem registers its own part."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any, get_type_hints

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from tvm_ops.problem.base import Operand, Problem

Arrays = Sequence[np.ndarray]
Definition = Callable[[Any, Arrays], tuple[np.ndarray, ...]]
Sample = tuple[Any, np.ndarray]  # an index into a logical output, and the right values there


@singledispatch
def evaluate(problem: Problem, inputs: Arrays) -> tuple[np.ndarray, ...]:
    """The logical outputs by the literal definition: unrounded float64, or the output's integer type."""
    raise NotImplementedError(f"{problem.op} has no reference")


def definition(function: Definition) -> Definition:
    """Registers it with `evaluate`. It gets float64 for every float, and may overflow without a warning."""

    @np.errstate(all="ignore")
    def widened(problem: Problem, inputs: Arrays) -> tuple[np.ndarray, ...]:
        return function(problem, [x if "int" in x.dtype.name else x.astype(np.float64) for x in inputs])

    return evaluate.register(get_type_hints(function)["problem"], widened)


@singledispatch
def sample(problem: Problem, inputs: Arrays) -> tuple[Sample, ...]:
    """Part of each output, for problems too large to evaluate whole."""
    return tuple((..., output) for output in evaluate(problem, inputs))


@singledispatch
def make_inputs(problem: Problem, seed: int = 0, small_integers: bool = False) -> list[np.ndarray]:
    """Seeded logical inputs. On small integers, sums of products are exact in float32."""
    rng = np.random.default_rng(seed)
    return [random_array(operand, rng, small_integers) for operand in problem.inputs]


def random_array(operand: Operand, rng: np.random.Generator, small_integers: bool = False) -> np.ndarray:
    """Floats with zero mean and unit variance, or integers over the whole range of a byte."""
    if small_integers:
        low = 0 if operand.dtype == "uint8" else -3
        return rng.integers(low, 4, operand.shape, np.int8).astype(operand.dtype)
    if "int" in operand.dtype:
        return rng.integers(0, 256, operand.shape, np.uint8).view(np.int8).astype(operand.dtype)
    drawn = np.float64 if operand.dtype == "float64" else np.float32
    return rng.standard_normal(operand.shape, drawn).astype(operand.dtype, copy=False)


def spread(extent: int, count: int) -> np.ndarray:
    """About `count` sorted indices: both ends, where padding and tails are, and a seeded few between."""
    if extent <= count:
        return np.arange(extent)
    between = np.random.default_rng(extent).choice(np.arange(2, extent - 2), count - 4, replace=False)
    return np.sort([0, 1, *between, extent - 2, extent - 1])
