"""Lp pooling and its gradient. docs/api.md describes the options."""

from typing import Any

import numpy as np

from tvm_ops.ops.call import Ints, call, in_each_rank
from tvm_ops.ops.pool import resolve_pool, window_fields


def _lp_pool(
    op: str, x: Any, p: float, kernel_size: Ints, stride: Ints | None = None, padding: Any = 0,
    dilation: Ints = 1, ceil_mode: bool = False, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """(sum of |x| ** p) ** (1 / p) over each window."""
    fields = window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm) | {"p": p}
    return call(resolve_pool, {"x": x, "out": out}, backend, op, "forward", layout, out_dtype, fields)


def _lp_pool_backward(
    op: str, grad_output: Any, x: Any, p: float, kernel_size: Ints, stride: Ints | None = None,
    padding: Any = 0, dilation: Ints = 1, ceil_mode: bool = False, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of Lp pooling, with x's type and order. It is zero wherever x is."""
    fields = window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm) | {"p": p}
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(resolve_pool, arrays, backend, op, "data", layout, None, fields)


lp_pool1d, lp_pool2d, lp_pool3d = in_each_rank(_lp_pool, "lp_pool{}d")


lp_pool1d_backward, lp_pool2d_backward, lp_pool3d_backward = in_each_rank(
    _lp_pool_backward, "lp_pool{}d_backward"
)
