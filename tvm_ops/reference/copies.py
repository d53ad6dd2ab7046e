"""Strided copies and padding, by NumPy's indexing."""

import numpy as np

from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.reference.base import Arrays, evaluate


def _widened(array: np.ndarray) -> np.ndarray:
    return array if "int" in array.dtype.name else array.astype(np.float64)


@evaluate.register
def _strided_copy(problem: StridedCopy, inputs: Arrays) -> tuple[np.ndarray, ...]:
    offsets = problem.start + np.tensordot(problem.strides, np.indices(problem.shape), 1)
    return (_widened(inputs[0])[offsets],)


@evaluate.register
def _pad(problem: Pad, inputs: Arrays) -> tuple[np.ndarray, ...]:
    axes = list(zip(problem.shape, problem.out, problem.before, strict=True))
    widths = [(max(before, 0), max(out - before - size, 0)) for size, out, before in axes]
    options = {"mode": problem.mode} | (
        {"constant_values": problem.value} if problem.mode == "constant" else {}
    )
    padded = np.pad(_widened(inputs[0]), widths, **options)  # type: ignore[call-overload]
    return (padded[tuple(slice(max(-before, 0), max(-before, 0) + out) for _, out, before in axes)],)
