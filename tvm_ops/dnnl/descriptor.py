"""Says a problem in oneDNN's terms. The two structures mirror those of binding.c."""

import ctypes
import enum
import math
from collections.abc import Sequence
from typing import Any

from tvm_ops.problem.base import Axis, Operand, Problem
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pool

_INT = ctypes.c_int64


class Tensor(ctypes.Structure):
    _fields_ = (
        *((name, _INT) for name in ("arg", "dtype", "rank")),
        *((name, _INT * 12) for name in ("dims", "strides")),
        *((name, _INT) for name in ("tag", "working_tag", "limit")),
    )


class Descriptor(ctypes.Structure):
    _fields_ = (
        *((name, _INT) for name in ("primitive", "algorithm")),
        *((name, _INT * 3) for name in ("kernel", "strides", "gaps", "before", "after")),
        *((name, _INT) for name in ("scale_mask", "activated")),
        *((name, ctypes.c_double) for name in ("alpha", "beta", "k")),
        ("count", _INT),
        ("tensors", Tensor * 5),
    )


Primitive = enum.IntEnum(
    "Primitive", "CONV CONV_DATA CONV_WEIGHTS DECONV POOL POOL_BACKWARD LRN LRN_BACKWARD", start=0
)

# The values of oneDNN's enumerations, which hold throughout 3.x.
DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_CONV_DIRECT, _DECONV_DIRECT, _LRN_ACROSS_CHANNELS = 0x1, 0xA, 0xAFF
_MAX, _AVG_WITH_PADDING, _AVG_WITHOUT_PADDING = 0x1FF, 0x2FF, 0x3FF
_SRC, _DST, _WEIGHTS, _BIAS, _DIFF, _SCALES = 1, 17, 33, 41, 128, 4096
_ANY = 1
_BLOCKED = {("NCDHW8c", 4): 102, ("NCDHW16c", 4): 78, ("NCDHW8c", 5): 142, ("NCDHW16c", 5): 121}

# The bits of infinity. One less is the largest finite value, where oneDNN's running maximum starts.
_INFINITY = {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}


def trailing_padding(axis: Axis) -> int:
    """oneDNN derives the output size from both pads, so it needs the one that an Axis leaves implied."""
    return max(0, axis.span(axis.out) - axis.before - axis.size)


def descriptor_of(problem: Problem, checked: bool = True, reordered: bool = True) -> Descriptor:
    """With `checked`, the kernel reports the non-finite inputs that oneDNN would treat its own way.

    With `reordered`, it may copy volumes into a format of oneDNN's choice.
    """
    match problem:
        case Conv():
            descriptor, tensors = _conv(problem)
        case Pool():
            descriptor, tensors = _pool(problem)
        case Lrn():
            descriptor, tensors = _lrn(problem)
        case _:
            raise ValueError(f"oneDNN is not used for {problem.op}")
    for tensor in tensors:
        tensor.limit *= checked
        tensor.working_tag *= reordered or tensor.arg % _DIFF == _WEIGHTS
    descriptor.count = len(tensors)
    descriptor.tensors = tuple(tensors)
    return descriptor


def _conv(problem: Conv) -> tuple[Descriptor, list[Tensor]]:
    epilogue = problem.epilogue
    activated = epilogue.activation is not None
    # Only oneDNN's deconvolution has a bias, an activation and integer types. Its plain gradient is faster.
    finished = activated or epilogue.bias_dtype or epilogue.scaled or problem.sum_dtype == "int32"
    if problem.contraction == "forward":
        primitive, args = Primitive.CONV, (_SRC, _WEIGHTS, _DST)
    elif problem.contraction == "weights":
        primitive, args = Primitive.CONV_WEIGHTS, (_SRC, _DIFF + _WEIGHTS, _DIFF + _DST)
    elif finished:
        primitive, args = Primitive.DECONV, (_DST, _WEIGHTS, _SRC)
    else:
        primitive, args = Primitive.CONV_DATA, (_DIFF + _SRC, _WEIGHTS, _DIFF + _DST)

    axes = _used_axes(problem.axes)
    tensors = {
        "x": _volume(problem.x, args[0], len(axes), working_tag=_ANY),
        "weight": _weight(problem, args[1], len(axes), transposed=primitive == Primitive.DECONV),
        "y": _volume(problem.y, args[2], len(axes), working_tag=_ANY),
    }
    source = problem.inputs[0]
    odd_pairs = source.dtype.endswith("float16") and source.shape[1] // problem.groups % 2
    for operand in problem.inputs:
        if operand.name in ("bias", "scale"):
            arg = _BIAS if operand.name == "bias" else _SCALES + _WEIGHTS
            tensors[operand.name] = _tensor(arg, operand.dtype, operand.shape, (1,))
        # oneDNN's ReLU turns NaN into zero, and whether it multiplies the padding depends on its kernel.
        # Its 16-bit kernels take channels in pairs, and fill up an odd count with a neighbour times zero.
        if activated or problem.contraction == "weights" or operand.name == "weight" or odd_pairs:
            tensors[operand.name].limit = _INFINITY.get(operand.dtype, 0)
    descriptor = _windowed(
        axes,
        primitive=primitive,
        algorithm=_DECONV_DIRECT if primitive == Primitive.DECONV else _CONV_DIRECT,
        scale_mask=epilogue.scaled * (0b11 if problem.groups > 1 else 0b1),
        activated=activated,
        alpha=epilogue.activation.alpha if epilogue.activation else 0.0,
    )
    return descriptor, [tensors[operand.name] for operand in (*problem.inputs, *problem.outputs)]


def _pool(problem: Pool) -> tuple[Descriptor, list[Tensor]]:
    axes = _used_axes(problem.axes)
    average = _AVG_WITHOUT_PADDING if problem.counted_after is None else _AVG_WITH_PADDING
    descriptor = _windowed(
        axes,
        primitive=Primitive.POOL_BACKWARD if problem.backward else Primitive.POOL,
        algorithm=_MAX if problem.kind == "max" else average,
    )
    tensors = _volumes(problem, len(axes))
    for tensor in tensors:
        if problem.kind == "max" and tensor.arg == _SRC and problem.x_dtype in _INFINITY:
            tensor.limit = _INFINITY[problem.x_dtype] - 1
    return descriptor, tensors


def _lrn(problem: Lrn) -> tuple[Descriptor, list[Tensor]]:
    size = problem.before + 1 + problem.after
    descriptor = Descriptor(
        primitive=Primitive.LRN_BACKWARD if problem.backward else Primitive.LRN,
        algorithm=_LRN_ACROSS_CHANNELS,
        kernel=(size,),
        alpha=problem.alpha * size,  # oneDNN divides it by the size
        beta=problem.beta,
        k=problem.bias,
    )
    tensors = _volumes(problem, rank=2)  # its fast kernels are all 2D
    for tensor, operand in zip(tensors, problem.inputs, strict=False):
        tensor.limit = _INFINITY[operand.dtype]
    return descriptor, tensors


def _used_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Drops a unit depth, since some of oneDNN's fast kernels are 2D only."""
    return axes[1:] if axes[0] == Axis() else axes


def _windowed(axes: Sequence[Axis], **fields: Any) -> Descriptor:
    return Descriptor(
        kernel=tuple(axis.kernel for axis in axes),
        strides=tuple(axis.stride for axis in axes),
        gaps=tuple(axis.dilation - 1 if axis.kernel > 1 else 0 for axis in axes),  # counted from zero
        before=tuple(axis.before for axis in axes),
        after=tuple(trailing_padding(axis) for axis in axes),
        **fields,
    )


def _volumes(problem: Problem, rank: int) -> list[Tensor]:
    """Pooling and LRN take no `any` for their source, so NCDHW is reordered into blocks.

    On NCDHW itself pooling is several times slower, and LRN keeps a running sum that spreads the
    rounding error of one large value over all later channels.
    """
    args = {"x": _SRC, "y": _DST, "grad_x": _DIFF + _SRC, "grad_y": _DIFF + _DST}
    operands = (*problem.inputs, *problem.outputs)
    working_tag = _BLOCKED["NCDHW8c", rank + 2] if operands[0].layout == "NCDHW" else 0
    return [_volume(operand, args[operand.name], rank, working_tag) for operand in operands]


def _volume(operand: Operand, arg: int, rank: int, working_tag: int) -> Tensor:
    dims = list(operand.shape)
    tag = _BLOCKED.get((operand.layout, rank + 2), 0)
    strides = [0] * 5 if tag else _strides(operand, "NCDHW")
    if rank == 2:
        dims[2:4], strides[2:4] = [dims[2] * dims[3]], [strides[3]]
    return _tensor(arg, operand.dtype, dims, strides, tag=tag, working_tag=working_tag)


def _weight(problem: Conv, arg: int, rank: int, transposed: bool) -> Tensor:
    """oneDNN's axes are ([groups], outputs, inputs, window), where a deconvolution's outputs are x's."""
    filters, *window = zip(problem.weight.shape, _strides(problem.weight, "OIDHW"), strict=True)
    filters_in_group = problem.filters // problem.groups
    pair = [(filters_in_group, filters[1]), window[0]]
    groups = [(problem.groups, filters_in_group * filters[1])] if problem.groups > 1 else []
    dims, strides = zip(*groups, *(pair[::-1] if transposed else pair), *window[-rank:], strict=True)
    return _tensor(arg, problem.weight_dtype, dims, strides, working_tag=_ANY)


def _strides(operand: Operand, letters: str) -> list[int]:
    return [math.prod(operand.memory_shape[operand.layout.index(letter) + 1 :]) for letter in letters]


def _tensor(arg: int, dtype: str, dims: Sequence[int], strides: Sequence[int], **tags: int) -> Tensor:
    return Tensor(arg, DTYPES[dtype], len(dims), tuple(dims), tuple(strides), **tags)
