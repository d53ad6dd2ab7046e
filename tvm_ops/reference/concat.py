"""Concatenation by its definition."""

import numpy as np

from tvm_ops.problem.concat import Concat
from tvm_ops.reference.base import Arrays, evaluate


@evaluate.register
def _concat(problem: Concat, inputs: Arrays) -> tuple[np.ndarray, ...]:
    joined = np.concatenate(inputs, axis=1, dtype=np.float64)
    return (
        tuple(np.split(joined, np.cumsum(problem.channels)[:-1], axis=1)) if problem.backward else (joined,)
    )
