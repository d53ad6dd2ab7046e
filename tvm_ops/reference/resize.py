"""Resizing as a matrix for each axis, by ONNX's definition."""

from fractions import Fraction
from math import ceil, floor

import numpy as np

from tvm_ops.problem.resize import BLENDED_TAPS, CENTRED, TIE, Resize
from tvm_ops.reference.base import Arrays, definition

_HALF = Fraction(1, 2)
_ROUNDINGS = {
    "floor": lambda at, half: floor(at),
    "ceil": lambda at, half: ceil(at),
    "round_prefer_floor": lambda at, half: ceil(at - half),
    "round_prefer_ceil": lambda at, half: floor(at + half),
}


def _in_float32(kind: str, *numbers: float) -> np.floating:
    size, out, scale, cell, half = np.array([*numbers, 0.5], np.float32)
    scale = scale or out / size
    if kind == "align_corners":
        return np.float32(cell * (size - 1) / max(out - 1, 1))
    if kind == "half_pixel_symmetric":
        return np.float32(
            float(size / 2 * (1 - out / (scale * size))) + float(cell + half) / float(scale) - 0.5
        )
    if kind == "tf_half_pixel_for_nn":
        return np.float32((cell + half) / scale)
    return np.float32(cell / scale if kind == "asymmetric" else (cell + half) / scale - half)


def _coordinate(problem: Resize, size: int, out: int, scale: float, cell: int) -> Fraction:
    kind = problem.coordinates
    if (size == out and scale in (0, 1)) or (problem.onnx_runtime and problem.size == problem.out):
        return Fraction(cell)
    if problem.single and problem.mode == "linear" and size == out:
        return Fraction(cell)
    if kind == "pytorch_half_pixel" and out == 1:
        return Fraction(0)
    if problem.onnx_runtime:
        return Fraction(float(_in_float32(kind, size, out, scale, cell)))
    step = 1 / Fraction(scale) if scale else Fraction(size, out)
    if kind == "align_corners":
        length = out if problem.single else size / step
        step = Fraction(size - 1) / (length - 1) if length > 1 else Fraction(0)
    half = _HALF if "half_pixel" in kind else 0
    scaled = float(
        np.float32(float(cell + half)) * np.float32(float(step)) if problem.single else (cell + half) * step
    )
    shift = (size - out * step) / 2 if kind == "half_pixel_symmetric" else 0
    return Fraction(float(Fraction(scaled) - half * (kind in CENTRED)) + float(shift))


def cubic_weight(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys' kernel, up to a distance of 2."""
    near, far = (np.polyval(terms, distance) for terms in ([a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a]))
    return np.where(distance <= 1, near, far)


def _cubic_row(problem: Resize, size: int, at: Fraction) -> np.ndarray:
    cells = np.arange(-1, 3) + floor(at)
    weights, inside = cubic_weight(abs(cells - float(at)), problem.cubic_coefficient), cells.clip(0, size - 1)
    row = np.bincount(inside, weights * ((inside == cells) | (not problem.exclude_outside)), size)
    return np.asarray(row / row.sum())


def _matrix(problem: Resize, axis: int) -> np.ndarray:
    """Indexed by the cell of y, and then that of x."""
    size, out = problem.size[axis], problem.out[axis]
    matrix = np.zeros((out, size))
    for cell in range(out):
        found = _coordinate(problem, size, out, problem.scales[axis], cell)
        at = min(max(found, Fraction(0)), size - 1)
        if problem.mode == "cubic" and size > 1:
            matrix[cell] = _cubic_row(problem, size, found)
        elif problem.mode in BLENDED_TAPS:
            matrix[cell] = np.maximum(0, 1 - abs(np.arange(size) - float(at)))
        else:
            matrix[cell, _ROUNDINGS[problem.mode](at, _HALF + Fraction(TIE) * problem.onnx_runtime)] = 1
    return matrix


@definition
def _resize(problem: Resize, inputs: Arrays) -> tuple[np.ndarray, ...]:
    found = inputs[0]
    for axis in range(3):
        matrix = _matrix(problem, axis)
        if problem.mode not in BLENDED_TAPS and not problem.backward:
            found = found.take(matrix.argmax(1), axis + 2)
        else:
            product = np.tensordot(found, matrix, (axis + 2, 0 if problem.backward else 1))
            found = np.moveaxis(product, -1, axis + 2)
    return (found,)
