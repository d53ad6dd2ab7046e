"""Adaptive pooling and its gradients. docs/api.md describes the options."""

from typing import Any

import numpy as np

from tvm_ops.ops.call import call, in_each_rank
from tvm_ops.ops.pool import resolve_pool
from tvm_ops.problem import arguments


def _adaptive_avg_pool(
    op: str, x: Any, output_size: Any, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """Adaptive average pooling, as PyTorch's. None in `output_size` keeps that axis's size."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    return call(resolve_pool, {"x": x, "out": out}, backend, op, "forward", layout, out_dtype, fields)


def _adaptive_avg_pool_backward(
    op: str, grad_output: Any, x: Any, output_size: Any, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of adaptive average pooling. Reads only the shape, type and memory order of x."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(resolve_pool, arrays, backend, op, "data", layout, None, fields)


def _adaptive_max_pool(
    op: str, x: Any, output_size: Any, return_indices: bool = False, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> Any:  # fmt: skip
    """Adaptive max pooling, as PyTorch's. With `return_indices`, also each maximum's flat position."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    which = "argmax" if arguments.flag("return_indices", return_indices) else "forward"
    return call(resolve_pool, {"x": x, "out": out}, backend, op, which, layout, out_dtype, fields)


def _adaptive_max_pool_backward(
    op: str, grad_output: Any, x: Any, output_size: Any, indices: Any = None, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of adaptive max pooling. Without `indices`, finds the maxima again."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    arrays = {"grad_output": grad_output, "x": x, "indices": indices, "out": out}
    which = "data_from_x" if indices is None else "data"
    return call(resolve_pool, arrays, backend, op, which, layout, None, fields)


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = in_each_rank(
    _adaptive_avg_pool, "adaptive_avg_pool{}d"
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = in_each_rank(
    _adaptive_max_pool, "adaptive_max_pool{}d"
)
adaptive_avg_pool1d_backward, adaptive_avg_pool2d_backward, adaptive_avg_pool3d_backward = in_each_rank(
    _adaptive_avg_pool_backward, "adaptive_avg_pool{}d_backward"
)
adaptive_max_pool1d_backward, adaptive_max_pool2d_backward, adaptive_max_pool3d_backward = in_each_rank(
    _adaptive_max_pool_backward, "adaptive_max_pool{}d_backward"
)
