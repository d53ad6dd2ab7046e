"""The promised error bounds, and comparison under them."""

import numpy as np

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.conv import HALF_RMS_BOUND, is_half
from tvm_ops.reference.base import Arrays, evaluate

_LAST_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_HALF_BOUND = 4 * HALF_RMS_BOUND  # Winograd's error is several times its RMS at the corners of a tile


def error_bound(output: Operand, half: bool = False) -> float:
    """The largest error allowed in an output, as a share of its largest right value."""
    if "int" in output.dtype:
        return 0.0
    if output.dtype == "float64":
        return 1e-12
    summing = _HALF_BOUND if half else 5e-5 if output.name == "weight" else 2e-5
    return summing + _LAST_ROUNDING.get(output.dtype, 0.0)


def rms_mismatch(output: Operand, got: np.ndarray, want: np.ndarray) -> str | None:
    """How `got` breaks the promise of half precision, or None. Only finite right values count."""
    finite = np.isfinite(want)
    right = want[finite].astype(np.float64)
    error, size = np.linalg.norm(got[finite].astype(np.float64) - right), np.linalg.norm(right)
    bound = HALF_RMS_BOUND + _LAST_ROUNDING.get(output.dtype, 0.0)
    return None if error <= bound * size else f"its RMS error is over {bound:.2g} of the result's RMS"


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
        wrong = mismatch(got, rounded, 0.0 if exact else error_bound(operand, is_half(problem)), least)
        if is_half(problem) and want is wanted[0]:
            wrong = wrong or rms_mismatch(operand, got, want)
        if wrong:
            raise AssertionError(f"{operand.name}: {wrong}, in {problem}")
