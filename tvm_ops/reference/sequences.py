"""Ranges and running totals, by NumPy's."""

import numpy as np

from tvm_ops.problem.sequences import Accumulate, Arange
from tvm_ops.reference.base import Arrays, definition

_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


@definition
def _arange(problem: Arange, inputs: Arrays) -> tuple[np.ndarray, ...]:
    return (problem.start + np.arange(problem.count) * problem.step,)


@definition
def _accumulate(problem: Accumulate, inputs: Arrays) -> tuple[np.ndarray, ...]:
    (x,), order = inputs, -1 if problem.reverse else 1
    steps = _UFUNCS[problem.operator].accumulate(x[:, ::order], 1, x.dtype)
    return (steps[:, ::order] if problem.cumulative else steps[:, -1:],)
