"""Quantisation. Layers are read as float32 ones between these nodes, for quantized_layers.py to join."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from tvm_ops.graph.movement import Concatenation
from tvm_ops.graph.pointwise import WHOLE, Calculate
from tvm_ops.graph.quantization import DEQUANTIZING, Dequantization, Quantization, quantizing
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.dense import matmul
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.reductions import reduced
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.windows import AutoPad, conv
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.tensors import dtype_of
from tvm_ops.onnx.values import CHANNELS, Tensor, Value, axis_of, constant, is_constant, spliced
from tvm_ops.problem.sizes import ceil_div, is_open

_BYTES = ("int8", "uint8")
_QUANTIZED = (*_BYTES, "int16", "uint16")
_SIGNED = Calculate(("x0", "float32", "128.0", "sub", "int8"), (WHOLE,), typed=True)
_SMALLEST_SCALE = 2.0**-100  # whose multiples neither overflow nor lose digits


def _spread(builder: Builder, x: Value, given: Value, axis: int, block: int) -> Any:
    """A scale or a zero point in float32, in a shape that broadcasts to that of x."""
    given = converted(builder, given, "float32")
    if math.prod(given.shape) == 1:
        return reshaped(given, ())
    axis = axis_of(axis, x.ndim)
    if block < 1:
        builder.require(math.prod(given.shape), x.shape[axis], "it needs a scale for each cell", equal=True)
        return reshaped(given, spliced((1,) * x.ndim, axis, math.prod(given.shape)))
    if is_open(x.shape[axis]):
        raise Unsupported("blocks along an open axis")
    given = constant(given, "a scale by block")
    if given.ndim != x.ndim or given.shape[axis] != ceil_div(x.shape[axis], block):
        raise ValueError(f"scales of shape {given.shape} do not fit blocks of {block} along axis {axis}")
    builder.spend((8 + given.nbytes // given.shape[axis]) * x.shape[axis])
    return given.take(np.arange(x.shape[axis]) // block, axis)


def _parameters(builder: Builder, x: Value, scale: Value, zero: Value | None, axis: int, block: int) -> Any:
    return [
        _spread(builder, x, each, axis, block) for each in (scale, np.zeros(()) if zero is None else zero)
    ]


def _is_per_tensor(parameters: list[Value], dtype: str) -> bool:
    return dtype in _BYTES and all(is_constant(each) and not each.ndim for each in parameters)


def _quantized(builder: Builder, x: Value, parameters: Any, dtype: str, in_half: bool = False) -> Value:
    if dtype not in _QUANTIZED:
        raise ValueError(f"it cannot quantise to {dtype}")
    x, (scale, zero), limits = converted(builder, x, "float32"), parameters, np.iinfo(dtype)
    if all(map(is_constant, (x, scale, zero))):
        builder.spend(4 * math.prod(x.shape))
        steps = np.rint((x / scale).astype(np.float16 if in_half else np.float32)).astype(np.float32)
        return np.asarray(np.fmin(np.fmax(steps + zero, limits.min), limits.max), dtype)
    if in_half or not _is_per_tensor(parameters, dtype):
        return calculated(builder, quantizing(dtype, "x0 x1 div" + " float16" * in_half), x, scale, zero)
    x = builder.tensor(x)
    if dtype == "uint8" or not zero:
        return replace(x, value=_in_bytes(builder, x.value, scale, zero, dtype))
    # VNNI multiplies unsigned bytes. Signed ones without a zero point stay, since zeros can pad them.
    unsigned = _in_bytes(builder, x.value, scale, zero + 128, "uint8")
    return builder.applied(_SIGNED, replace(x, value=unsigned), dtype=dtype)


def _in_bytes(builder: Builder, x: int, scale: np.ndarray, zero: np.ndarray, dtype: str) -> int:
    """A quantiser puts these nodes around every other, so bytes are joined as such, and not made again."""
    operator, inputs = builder.graph.nodes[x][:2]
    if isinstance(operator, Dequantization) and builder.dtype_of(inputs[0]) == dtype:
        same = [builder.constants[each].item() for each in inputs[1:]] == [scale, zero]
        if same and _SMALLEST_SCALE < scale < 1 / _SMALLEST_SCALE:
            return int(inputs[0])
    if builder.sole_producer(x, Concatenation) and not any(
        builder.sole_producer(part, Concatenation) for part in inputs
    ):
        parts = [_in_bytes(builder, part, scale, zero, dtype) for part in inputs]
        shapes = [spliced(builder.shape_of(x), CHANNELS, builder.shape_of(part)[CHANNELS]) for part in parts]
        joined = builder.add(operator, *parts, shapes=shapes)
        builder.labels[joined] = builder.labels[x]
        return joined
    return builder.add(Quantization(dtype), x, *_scalars(builder, scale, zero), dtype=dtype)


def _scalars(builder: Builder, *numbers: np.ndarray) -> list[int]:
    return [builder.tensor(np.asarray(each)).value for each in numbers]


def _dequantized(builder: Builder, x: Any, parameters: Any) -> Value:
    scale, zero = parameters
    if all(map(is_constant, (x, scale, zero))):
        builder.spend(8 * x.size)
        steps = x.astype(np.float32) - zero
        y = np.asarray(steps * scale)
        if y.ndim > 1 and y.size and -128 <= steps.min() <= steps.max() <= 127:
            builder.quantized_weights[id(y)] = (y, steps.astype(np.int8), np.broadcast_to(scale, y.shape))
        return y
    if not _is_per_tensor(parameters, builder.dtype_of(x)):
        return calculated(builder, DEQUANTIZING, x, scale, zero)
    if (node := builder.graph.nodes[x.value]).operator == _SIGNED:
        x, zero = replace(x, value=node.inputs[0]), zero + 128
    return builder.applied(Dequantization(), x, *_scalars(builder, scale, zero), dtype="float32")


@folds("QuantizeLinear")
@reads("QuantizeLinear")
def _quantize_linear(
    builder: Builder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1,
    block_size: int = 0, output_dtype: int = 0, precision: Literal[0, 1, 10] = 0, saturate: int = 1,
) -> Value:  # fmt: skip
    dtype = dtype_of(output_dtype) if output_dtype else "uint8" if zero is None else builder.types[2]
    in_half = (dtype_of(precision) if precision else builder.types[1]) == "float16"
    return _quantized(builder, x, _parameters(builder, x, scale, zero, axis, block_size), dtype, in_half)


@folds("DequantizeLinear")
@reads("DequantizeLinear")
def _dequantize_linear(
    builder: Builder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1,
    block_size: int = 0, output_dtype: Literal[0, 1, 10] = 0,
) -> Value:  # fmt: skip
    y = _dequantized(builder, x, _parameters(builder, x, scale, zero, axis, block_size))
    if (dtype_of(output_dtype) if output_dtype else builder.types[1]) != "float16":
        return y
    return calculated(builder, "x0 float16", y) if isinstance(y, Tensor) else y.astype(np.float16)


@reads("DynamicQuantizeLinear")
def _dynamic_quantize_linear(builder: Builder, x: Value) -> list[Value]:
    """The range always holds zero. One that holds nothing else gets a scale of 1, as in ONNX Runtime."""
    x = builder.tensor(x)
    builder.shared.add(x.value)
    low, high = (reshaped(reduced(kind, builder, x, list(range(x.ndim))), ()) for kind in ("min", "max"))
    builder.shared.add(builder.tensor(low).value)
    scale = calculated(builder, "x1 0 max x0 0 min equal 1 x1 0 max x0 0 min sub 255 div where", low, high)
    builder.shared.add(scale.value)
    zero = calculated(builder, "0 x0 0 min x1 div sub 255 min round", low, scale)
    builder.shared.add(zero.value)
    return [_quantized(builder, x, (scale, zero), "uint8"), scale, converted(builder, zero, "uint8")]


def _as_floats(builder: Builder, x: Value, scale: Value | None, zero: Value | None, axis: int) -> Value:
    return _dequantized(
        builder, x, _parameters(builder, x, np.ones(()) if scale is None else scale, zero, axis, 0)
    )


@reads("QLinearConv")
def _q_linear_conv(
    builder: Builder, x: Value, x_scale: Value, x_zero: Value, weight: Value, scale: Value, zero: Value,
    y_scale: Value, y_zero: Value, bias: Value | None = None, *, auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None, group: int = 1, kernel_shape: list[int] | None = None,
    pads: list[int] | None = None, strides: list[int] | None = None,
) -> Value:  # fmt: skip
    x, weight = _as_floats(builder, x, x_scale, x_zero, 1), _as_floats(builder, weight, scale, zero, 0)
    if bias is not None:
        bias = _as_floats(builder, bias, combined("Mul", builder, x_scale, scale), None, 0)
    y = conv(
        builder, x, weight, bias, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    return _quantized(builder, y, _parameters(builder, y, y_scale, y_zero, 1, 0), builder.types[7])


@reads("QLinearMatMul")
def _q_linear_matmul(
    builder: Builder, a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value,
    y_scale: Value, y_zero: Value,
) -> Value:  # fmt: skip
    y = matmul(
        builder, _as_floats(builder, a, a_scale, a_zero, -2), _as_floats(builder, b, b_scale, b_zero, -1)
    )
    return _quantized(builder, y, _parameters(builder, y, y_scale, y_zero, -2, 0), builder.types[7])


@reads("ConvInteger")
def _conv_integer(
    builder: Builder, x: Value, weight: Value, x_zero: Value | None = None, zero: Value | None = None, *,
    auto_pad: AutoPad = "NOTSET", dilations: list[int] | None = None, group: int = 1,
    kernel_shape: list[int] | None = None, pads: list[int] | None = None, strides: list[int] | None = None,
) -> Value:  # fmt: skip
    y = conv(
        builder, _as_floats(builder, x, None, x_zero, 1), _as_floats(builder, weight, None, zero, 0),
        auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    return calculated(builder, "x0 round int32", y)


@reads("MatMulInteger")
def _matmul_integer(
    builder: Builder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    y = matmul(builder, _as_floats(builder, a, None, a_zero, -2), _as_floats(builder, b, None, b_zero, -1))
    return calculated(builder, "x0 round int32", y)
