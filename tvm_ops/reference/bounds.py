"""The promised error bounds, and comparison under them."""

import numpy as np

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.reference.base import Arrays, evaluate

_LAST_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}


def error_bound(output: Operand) -> float:
    """The largest error allowed in an output, as a share of its largest right value."""
    if "int" in output.dtype:
        return 0.0
    if output.dtype == "float64":
        return 1e-12
    return (5e-5 if output.name == "weight" else 2e-5) + _LAST_ROUNDING.get(output.dtype, 0.0)


def mismatch(got: np.ndarray, want: np.ndarray, bound: float, least: float = 0.0) -> str | None:
    """How `got` breaks the bound or misplaces a NaN or an infinity, or None if it does neither.

    The bound is a share of the largest right value, or of `least`.
    """
    if got.shape != want.shape:
        return f"the shape is {got.shape}, expected {want.shape}"
    got, want = got.astype(np.float64), want.astype(np.float64, copy=False)
    largest = np.abs(want).max(where=np.isfinite(want), initial=least)
    right = np.isclose(got, want, rtol=0.0, atol=bound * largest, equal_nan=True)
    if right.all():
        return None
    first = tuple(int(index) for index in np.unravel_index(right.argmin(), right.shape))
    return (
        f"{right.size - right.sum()} of {right.size} values are off by over {bound * largest:.2g}; "
        f"at {first} it is {got[first]:.9g}, expected {want[first]:.9g}"
    )


def _standard_error(values: np.ndarray, means: int) -> float:
    finite = values[np.isfinite(values)].astype(np.float64)
    return float(np.sqrt(np.square(finite).sum() * means) / values.size)


def assert_matches(problem: Problem, inputs: Arrays, outputs: Arrays, exact: bool = False) -> None:
    """Raises AssertionError unless these logical outputs are right for these logical inputs."""
    wanted = evaluate(problem, inputs)
    for operand, got, want in zip(problem.outputs, outputs, wanted, strict=True):
        # Terms may cancel to a mean of any smallness, but their rounding goes by its standard error.
        least = _standard_error(wanted[0], want.size) if operand.name == "mean" else 0.0
        rounded = want.astype(operand.dtype) if exact else want
        if wrong := mismatch(got, rounded, 0.0 if exact else error_bound(operand), least):
            raise AssertionError(f"{operand.name}: {wrong}, in {problem}")
