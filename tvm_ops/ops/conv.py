"""Convolution, deconvolution and their gradients, at any rank. docs/api.md describes the options."""

from typing import Any

import numpy as np

from tvm_ops.ops.call import Ints, call
from tvm_ops.ops.conv_arguments import forward_arrays, resolve


def conv(
    op: str, x: Any, weight: Any, bias: Any = None,
    stride: Ints = 1, padding: Any = 0, dilation: Ints = 1, groups: int = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single", activation: Any = None, scale: Any = None, out_dtype: Any = None,
    out: Any = None,
) -> np.ndarray:  # fmt: skip
    """Convolution, as PyTorch's. The weight is (out, in / groups, *kernel)."""
    options = (stride, padding, 0, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = forward_arrays(x, weight, bias, scale, out)
    return call(resolve, arrays, backend, op, ("forward",), None, *options, out_dtype, activation)


def conv_backward_data(
    op: str, grad_output: Any, weight: Any, input_shape: Ints,
    stride: Ints = 1, padding: Any = 0, dilation: Ints = 1, groups: int = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single", out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of a convolution's input, in grad_output's memory order."""
    options = (stride, padding, 0, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = {"grad_output": grad_output, "weight": weight, "out": out}
    return call(resolve, arrays, backend, op, ("data",), input_shape, *options, out_dtype)


def conv_backward_weights(
    op: str, grad_output: Any, x: Any, weight_shape: Ints,
    stride: Ints = 1, padding: Any = 0, dilation: Ints = 1, groups: int = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single", out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of a convolution's weight."""
    options = (stride, padding, 0, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(resolve, arrays, backend, op, ("weights",), weight_shape, *options, out_dtype)


def conv_backward(
    op: str, grad_output: Any, x: Any, weight: Any,
    stride: Ints = 1, padding: Any = 0, dilation: Ints = 1, groups: int = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single",
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # fmt: skip
    """The gradients of the input, the weight and the bias, with the types of x and the weight."""
    options = (stride, padding, 0, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = {"grad_output": grad_output, "x": x, "weight": weight}
    return call(resolve, arrays, backend, op, ("data", "weights", "bias"), None, *options)


def deconv(
    op: str, x: Any, weight: Any, bias: Any = None,
    stride: Ints = 1, padding: Any = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single", activation: Any = None, scale: Any = None, out_dtype: Any = None,
    out: Any = None,
) -> np.ndarray:  # fmt: skip
    """Transposed convolution, as PyTorch's conv_transpose. The weight is (in, out / groups, *kernel)."""
    options = (stride, padding, output_padding, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = forward_arrays(x, weight, bias, scale, out)
    return call(resolve, arrays, backend, op, ("forward",), None, *options, out_dtype, activation)


def deconv_backward_data(
    op: str, grad_output: Any, weight: Any, input_shape: Ints,
    stride: Ints = 1, padding: Any = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single", out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of a transposed convolution's input, in grad_output's memory order."""
    options = (stride, padding, output_padding, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = {"grad_output": grad_output, "weight": weight, "out": out}
    return call(resolve, arrays, backend, op, ("data",), input_shape, *options, out_dtype)


def deconv_backward_weights(
    op: str, grad_output: Any, x: Any, weight_shape: Ints,
    stride: Ints = 1, padding: Any = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single", out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of a transposed convolution's weight."""
    options = (stride, padding, output_padding, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(resolve, arrays, backend, op, ("weights",), weight_shape, *options, out_dtype)


def deconv_backward(
    op: str, grad_output: Any, x: Any, weight: Any,
    stride: Ints = 1, padding: Any = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1, *,
    layout: str = "NCDHW", weight_layout: str | None = None, algorithm: str = "auto", backend: str = "auto",
    precision: str = "single",
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # fmt: skip
    """The gradients of the input, the weight and the bias, with the types of x and the weight."""
    options = (stride, padding, output_padding, groups, dilation, layout, weight_layout, algorithm, precision)
    arrays = {"grad_output": grad_output, "x": x, "weight": weight}
    return call(resolve, arrays, backend, op, ("data", "weights", "bias"), None, *options)
