"""SystemDS's 2D convolution, on row-major matrices that hold one image in each row.

Each function returns its result and the count of non-zeros in it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tvm_ops
from tvm_ops.problem import arguments
from tvm_ops.problem.axes import sliding_axes
from tvm_ops.runtime.arrays import as_array

__all__ = ["conv2d", "conv2d_backward_data", "conv2d_backward_filter"]

# A sparse input is expanded this many rows at a time, or fewer if they would hold more cells than this.
_EXPANDED_ROWS = 16
_EXPANDED_CELLS = 2**20


def conv2d(
    input: Any, filter: Any, C: int, H: int, W: int, K: int, R: int, S: int,
    strides: Any = 1, pads: Any = 0, bias: Any = None,
) -> tuple[np.ndarray, int]:  # fmt: skip
    """From input (N x CHW, dense or sparse), filter (K x CRS) and bias (K), the output (N x KPQ)."""
    geometry = _Geometry(C, H, W, K, R, S, strides, pads)
    input, weight = geometry.matrix("input", input), geometry.weight(filter)
    if bias is not None:
        bias = as_array("bias", bias)
        if bias.shape not in ((K,), (K, 1), (1, K)):
            raise ValueError(f"bias has shape {bias.shape}; expected K = {K} values")
        bias = bias.ravel()
    if not _is_sparse(input):
        return _counted(tvm_ops.conv2d(geometry.images("input", input), weight, bias, **geometry.options))
    output = np.empty((input.shape[0], *geometry.shapes["dout"]), weight.dtype.name)
    packed = tvm_ops.constant(weight)
    for rows, dense in _expanded(input):
        tvm_ops.conv2d(geometry.images("input", dense), packed, bias, out=output[rows], **geometry.options)
    return _counted(output)


def conv2d_backward_data(
    filter: Any, dout: Any, C: int, H: int, W: int, K: int, R: int, S: int, strides: Any = 1, pads: Any = 0
) -> tuple[np.ndarray, int]:
    """From filter (K x CRS) and dout (N x KPQ), the gradient of the input (N x CHW)."""
    geometry = _Geometry(C, H, W, K, R, S, strides, pads)
    weight, grad = geometry.weight(filter), geometry.images("dout", geometry.matrix("dout", dout))
    return _counted(tvm_ops.conv2d_backward_data(grad, weight, (len(grad), C, H, W), **geometry.options))


def conv2d_backward_filter(
    input: Any, dout: Any, C: int, H: int, W: int, K: int, R: int, S: int, strides: Any = 1, pads: Any = 0
) -> tuple[np.ndarray, int]:
    """From input (N x CHW, dense or sparse) and dout (N x KPQ), the gradient of the filter (K x CRS)."""
    geometry = _Geometry(C, H, W, K, R, S, strides, pads)
    input, grad = geometry.matrix("input", input), geometry.images("dout", geometry.matrix("dout", dout))
    if len(grad) != input.shape[0]:
        raise ValueError(f"dout has {len(grad)} rows; expected N = {input.shape[0]}, as input has")
    total = np.zeros((K, C, R, S))  # in float64, so that many parts add no error
    for rows, dense in _expanded(input) if _is_sparse(input) else [(slice(None), input)]:
        images = geometry.images("input", dense)
        total += tvm_ops.conv2d_backward_weights(grad[rows], images, total.shape, **geometry.options)
    return _counted(total.astype(grad.dtype.name))


class _Geometry:
    def __init__(self, C: int, H: int, W: int, K: int, R: int, S: int, strides: Any, pads: Any) -> None:
        C, H, W, K, R, S = map(arguments.integer, "CHWKRS", (C, H, W, K, R, S))
        strides, pads = (
            arguments.per_axis("strides", strides, 2),
            arguments.per_axis("pads", pads, 2, least=0),
        )
        P, Q = (axis.out for axis in sliding_axes((H, W), (R, S), strides, (1, 1), pads)[0])
        self.filters = K
        self.shapes = {"input": (C, H, W), "filter": (C, R, S), "dout": (K, P, Q)}
        # Winograd leaves rounding errors where the result is exactly zero, and they would be counted.
        self.options: dict[str, Any] = {"stride": strides, "padding": pads, "algorithm": "direct"}

    def matrix(self, name: str, value: Any) -> Any:
        matrix = value.tocsr() if name == "input" and _is_sparse(value) else as_array(name, value)
        rows = self.filters if name == "filter" else "N"
        first, second, third = self.shapes[name]
        columns = first * second * third
        if matrix.ndim != 2 or matrix.shape[1] != columns or rows not in ("N", matrix.shape[0]):
            raise ValueError(
                f"{name} has shape {matrix.shape}; expected ({rows}, {columns}), "
                f"each row {first} x {second} x {third}"
            )
        if name != "input" and matrix.dtype.name not in ("float64", "float32"):
            raise TypeError(f"{name} has type {matrix.dtype}; expected float64 or float32")
        return matrix

    def images(self, name: str, matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(len(matrix), *self.shapes[name])

    def weight(self, filter: Any) -> np.ndarray:
        return self.images("filter", self.matrix("filter", filter))


def _is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocsr")  # SciPy is not a dependency


def _expanded(matrix: Any) -> Iterator[tuple[slice, np.ndarray]]:
    step = max(1, min(_EXPANDED_ROWS, _EXPANDED_CELLS // matrix.shape[1]))
    for start in range(0, matrix.shape[0], step):
        rows = slice(start, start + step)
        yield rows, matrix[rows].toarray()


def _counted(images: np.ndarray) -> tuple[np.ndarray, int]:
    rows, first, second, third = images.shape
    return images.reshape(rows, first * second * third), int(np.count_nonzero(images))
