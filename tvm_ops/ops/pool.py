"""Pooling of every kind and its gradients, at any rank. docs/api.md describes the options."""

from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.ops.call import Arrays, Ints, Request, call
from tvm_ops.ops.volume import Volume
from tvm_ops.problem import arguments
from tvm_ops.problem.arguments import FLOATS
from tvm_ops.workloads.registry import LAYERS


def _resolve(
    arrays: Arrays, op: str, which: str, layout: Any, out_dtype: Any, fields: dict[str, Any]
) -> list[Request]:
    """For any pooling whose layer has `out_size`. Every array is brought into x's memory order."""
    rank = int(op[-2])
    x = Volume.of_floats("x", arrays["x"], rank, layout)
    if "kernel" in fields:
        arguments.per_axis("kernel_size", fields["kernel"], rank)
    if "grad_output" in arrays:
        grad_dtype = Volume.of_floats("grad_output", arrays["grad_output"], rank, layout).dtype
        arguments.check_mixable(x=x.dtype, grad_output=grad_dtype)
        out_dtype = grad_dtype
    out_dtype = x.dtype if out_dtype is None else arguments.dtype_of("out_dtype", out_dtype, FLOATS)
    layer = LAYERS[op](op=op, **x.fields, out_dtype=None if out_dtype == x.dtype else out_dtype, **fields)
    y = replace(x, size=layer.out_size, dtype=out_dtype)
    for name in ("grad_output", "indices"):
        if name in arrays:
            y.check_shape(name, arrays[name].shape)
    if "indices" in arrays and arrays["indices"].dtype.kind not in "iu":
        raise TypeError(f"indices has type {arrays['indices'].dtype}; expected int64 or other integers")
    forms = {"x": x.form, "y": y.form, "indices": replace(y, dtype="int64").form}
    return [Request.of(layer, which, forms)]


def _window_fields(*values: Any) -> dict[str, Any]:
    return dict(
        zip(("kernel", "stride", "padding", "dilation", "ceil_mode", "algorithm"), values, strict=True)
    )


def max_pool(
    op: str, x: Any, kernel_size: Ints, stride: Ints | None = None, padding: Any = 0, dilation: Ints = 1,
    ceil_mode: bool = False, return_indices: bool = False, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> Any:  # fmt: skip
    """Max pooling, as PyTorch's. With `return_indices`, also each maximum's flat position in its volume."""
    fields = _window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm)
    wanted = return_indices is not False and arguments.flag("return_indices", return_indices)
    which = "argmax" if wanted else "forward"
    return call(_resolve, {"x": x, "out": out}, backend, op, which, layout, out_dtype, fields)


def max_pool_backward(
    op: str, grad_output: Any, x: Any, kernel_size: Ints, stride: Ints | None = None, padding: Any = 0,
    dilation: Ints = 1, ceil_mode: bool = False, indices: Any = None, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of max pooling, with x's type and order. Without `indices`, finds the maxima again."""
    fields = _window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm)
    arrays = {"grad_output": grad_output, "x": x, "indices": indices, "out": out}
    which = "data_from_x" if indices is None else "data"
    return call(_resolve, arrays, backend, op, which, layout, None, fields)


def avg_pool(
    op: str, x: Any, kernel_size: Ints, stride: Ints | None = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None, dilation: Ints = 1, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """Average pooling, as PyTorch's, and with dilation."""
    fields = _window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm)
    fields |= {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return call(_resolve, {"x": x, "out": out}, backend, op, "forward", layout, out_dtype, fields)


def avg_pool_backward(
    op: str, grad_output: Any, x: Any, kernel_size: Ints, stride: Ints | None = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    dilation: Ints = 1, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of average pooling. Reads only the shape, type and memory order of x."""
    fields = _window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm)
    fields |= {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(_resolve, arrays, backend, op, "data", layout, None, fields)


def lp_pool(
    op: str, x: Any, p: float, kernel_size: Ints, stride: Ints | None = None, padding: Any = 0,
    dilation: Ints = 1, ceil_mode: bool = False, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """(sum of |x| ** p) ** (1 / p) over each window."""
    fields = _window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm) | {"p": p}
    return call(_resolve, {"x": x, "out": out}, backend, op, "forward", layout, out_dtype, fields)


def lp_pool_backward(
    op: str, grad_output: Any, x: Any, p: float, kernel_size: Ints, stride: Ints | None = None,
    padding: Any = 0, dilation: Ints = 1, ceil_mode: bool = False, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of Lp pooling, with x's type and order. It is zero wherever x is."""
    fields = _window_fields(kernel_size, stride, padding, dilation, ceil_mode, algorithm) | {"p": p}
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(_resolve, arrays, backend, op, "data", layout, None, fields)


def adaptive_avg_pool(
    op: str, x: Any, output_size: Any, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """Adaptive average pooling, as PyTorch's. None in `output_size` keeps that axis's size."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    return call(_resolve, {"x": x, "out": out}, backend, op, "forward", layout, out_dtype, fields)


def adaptive_avg_pool_backward(
    op: str, grad_output: Any, x: Any, output_size: Any, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of adaptive average pooling. Reads only the shape, type and memory order of x."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(_resolve, arrays, backend, op, "data", layout, None, fields)


def adaptive_max_pool(
    op: str, x: Any, output_size: Any, return_indices: bool = False, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> Any:  # fmt: skip
    """Adaptive max pooling, as PyTorch's. With `return_indices`, also each maximum's flat position."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    which = "argmax" if arguments.flag("return_indices", return_indices) else "forward"
    return call(_resolve, {"x": x, "out": out}, backend, op, which, layout, out_dtype, fields)


def adaptive_max_pool_backward(
    op: str, grad_output: Any, x: Any, output_size: Any, indices: Any = None, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of adaptive max pooling. Without `indices`, finds the maxima again."""
    fields = {"output_size": output_size, "algorithm": algorithm}
    arrays = {"grad_output": grad_output, "x": x, "indices": indices, "out": out}
    which = "data_from_x" if indices is None else "data"
    return call(_resolve, arrays, backend, op, which, layout, None, fields)
