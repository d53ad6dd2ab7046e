"""Whether we take a call that we can convert: only if we can tell PyTorch's result, and gain by it."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tvm_ops.graph.across_channels import ChannelNorm
from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Padding, Resampling
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import Activate, Sum
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.machine import cpu
from tvm_ops.runtime import limits
from tvm_ops.torch import internals
from tvm_ops.torch.capture.calls import DeclinedError, Linear, OperatorCall, SupportedCall, require
from tvm_ops.torch.capture.pending import PendingState
from tvm_ops.torch.options import as_requested
from tvm_ops.torch.reference import convolution_options, in_pytorch
from tvm_ops.torch.runtime.tensors import (
    channels_last,
    channels_second,
    is_readable,
    needs_grad,
    shape_in_3d,
    strides_in,
)

_LEAST_FLAT_FLOPS = 20e6  # of a 1D or 2D convolution; PyTorch is done with less before we have begun
_LEAST_LINEAR_FLOPS = 100e6
_LEAST_ROWS = 32  # of a linear layer. With fewer, packing its weight takes longer than PyTorch does
_LEAST_NORMALIZED = 1 << 21  # values, of a layer normalisation that is not of a volume
_CHECKED_FROM_BYTES = 1 << 30
# These are quicker than PyTorch's on any volume. The rest pay only beside one of them.
_WORTH_STARTING = (VolumeNorm, ChannelNorm, ResponseNorm, WindowPooling, AdaptivePooling)
_KEEPING_CHANNELS_LAST = {
    "group_norm", "batch_norm", "relu", "leaky_relu", "prelu", "elu", "gelu", "silu", "sigmoid", "tanh",
    "add", "sub", "mul", "cat", "concat", "max_pool2d", "max_pool3d", "avg_pool2d", "interpolate",
}  # fmt: skip
_UNKNOWN_STRIDES = "we cannot tell the strides that PyTorch gives its result"
_ONES = (1, 1, 1)


def settle_channels(call: OperatorCall, pending: PendingState) -> None:
    """A sum or an activation follows a deferred operand's channels. Other calls need theirs to agree."""
    volumes = call.operands[: call.volumes]
    places = {pending.channels_come_last(each) for each in volumes}
    if True in places and isinstance(call.operator, Activate | Sum) and may_wait(call):
        call.channels_come_last = True
    if (not call.channels_come_last) in places:
        pending.materialize(volumes)


def may_wait(call: OperatorCall) -> bool:
    """Of a call whose channels come last."""
    is_single = all([each is None or getattr(each, "dtype", None) == torch.float32 for each in call.operands])
    return is_single and not needs_grad(*call.operands) and not torch.is_autocast_enabled("cpu")


def check_support(name: str, call: OperatorCall, pending: PendingState) -> SupportedCall:
    """Raises DeclinedError."""
    given = [each for each in (*call.operands, *call.running[:2]) if each is not None]
    if not all([is_readable(each) and each.numel() for each in given]):
        raise DeclinedError("its tensors are not dense and on the CPU, or one is empty")
    if computed := [each for each in given[call.volumes :] if each in pending]:
        pending.materialize(computed)  # a weight's strides decide those of the result
    volumes, shape = call.operands[: call.volumes], _result_shape(call)
    if call.channels_come_last:
        _check_on_last_axis(call, shape, any(map(pending.is_deferred, volumes)))
    elif not any(each in pending for each in volumes):
        _check_worth(call, shape)
    dtype = _result_dtype(call)
    if call.in_place and (dtype, shape) != (volumes[0].dtype, _volume_shape(call, volumes[0])):
        raise DeclinedError("its result has another type or shape than the tensor that it overwrites")
    _check_fits(math.prod(shape) * dtype.itemsize)
    layout = _last_axis_layout(call, shape) if call.channels_come_last else _result_layout(name, call, shape)
    if isinstance(call.operator, Convolution):
        call.operator = as_requested(call.operator)
    return SupportedCall(name, call, shape, dtype, layout)


def _volume_shape(call: OperatorCall, volume: Tensor) -> tuple[int, ...]:
    return channels_second(volume.shape) if call.channels_come_last else volume.shape


def _result_shape(call: OperatorCall) -> tuple[int, ...]:
    volumes = [_volume_shape(call, each) for each in call.operands[: call.volumes]]
    others = [None if each is None else tuple(each.shape) for each in call.operands[call.volumes :]]
    shapes = [*map(shape_in_3d, volumes), *others]
    if isinstance(call.operator, Convolution):
        shapes[1] = shape_in_3d(call.operands[1].shape)
    try:
        shape = call.operator.shape(*shapes)
    except ValueError as error:
        raise DeclinedError(str(error)) from None
    return shape[:2] + shape[7 - len(volumes[0]) :]


def _check_fits(nbytes: int) -> None:
    """PyTorch then raises at this call, where the model may be ready for it."""
    if nbytes >= _CHECKED_FROM_BYTES:
        try:
            limits.check_fits(nbytes, "its result")
        except MemoryError as error:
            raise DeclinedError(str(error)) from None


def _check_worth(call: OperatorCall, shape: tuple[int, ...]) -> None:
    if isinstance(call.operator, Convolution):
        cells = call.operands[0].shape if call.operator.transposed else shape
        flops = 2 * call.operands[1].numel() * cells[0] * math.prod(cells[2:])
        if len(shape) < 5 and flops < _LEAST_FLAT_FLOPS:
            raise DeclinedError("it is too little work to gain")
    elif len(shape) < 5 or not isinstance(call.operator, _WORTH_STARTING):
        raise DeclinedError("no kernel of ours comes just before it")


def _check_on_last_axis(call: OperatorCall, shape: tuple[int, ...], follows_ours: bool) -> None:
    x, rows = call.operands[0], math.prod(shape) // shape[1]
    if not may_wait(call):
        is_volume_norm = isinstance(call.operator, ChannelNorm) and x.dim() == 5
        require(is_volume_norm, "it needs gradients, or is not in float32")
    elif isinstance(call.operator, Linear):
        is_large = follows_ours or 2 * rows * call.operands[1].numel() >= _LEAST_LINEAR_FLOPS
        require(is_large and rows >= _LEAST_ROWS, "it is too little work to gain")
    elif not follows_ours:
        require(isinstance(call.operator, ChannelNorm), "no kernel of ours comes just before it")
        require(x.dim() == 5 or x.numel() >= _LEAST_NORMALIZED, "it is too little work to gain")


def _last_axis_layout(call: OperatorCall, shape: tuple[int, ...]) -> str:
    """CHANNELS_LAST is contiguous here. A sum or an activation keeps the order of its first operand."""
    if not isinstance(call.operator, Activate | Sum):
        return CHANNELS_LAST
    volumes = call.operands[: call.volumes]
    known = (CHANNELS_LAST, PLANAR) if min(shape[1:]) > 1 else (CHANNELS_LAST,)
    layouts = {channels_last(strides_in(each, shape), volumes[0].dim()): each for each in known}
    require(all([x.stride() in layouts for x in volumes]), _UNKNOWN_STRIDES)
    return layouts[volumes[0].stride()]


def _result_dtype(call: OperatorCall) -> torch.dtype:
    dtypes = tuple([None if each is None else each.dtype for each in call.operands])
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    found = {*dtypes, autocast} - {None}
    if found == {torch.float32} or found == {torch.float64}:
        return found.pop()
    check_narrow(found)
    axes = tuple([0 if each is None else each.dim() for each in call.operands])
    if dtype := _tried(_smallest(call.operator), axes, dtypes, autocast):
        return dtype
    raise DeclinedError("PyTorch refuses its mix of types")


def check_narrow(dtypes: set[Any]) -> None:
    """Of a call that is not all in float32."""
    if not dtypes <= {torch.float32, torch.bfloat16}:
        raise DeclinedError(f"it computes in {' and '.join(sorted(map(str, dtypes)))}")
    if "amx_bf16" in cpu.flags():
        raise DeclinedError("PyTorch's own bfloat16 kernels use this CPU's AMX, and ours do not")


def _smallest(operator: Any) -> Any:
    if isinstance(operator, Convolution):
        return Convolution(transposed=operator.transposed)
    if isinstance(operator, WindowPooling):
        return WindowPooling(operator.kind, _ONES, _ONES)
    if isinstance(operator, Resampling):
        return Resampling((2, 2, 2), operator.mode, operator.coordinates)
    if isinstance(operator, Padding):
        return Padding((0, 0, 0), (0, 0, 1), operator.mode)
    if isinstance(operator, AdaptivePooling):
        return replace(operator, size=tuple(min(cells, 2) for cells in operator.size if cells))
    return replace(operator, groups=2) if isinstance(operator, VolumeNorm) else operator


@functools.lru_cache(1024)
def _tried(
    operator: Any, axes: tuple[int, ...], dtypes: tuple[Any, ...], autocast: Any
) -> torch.dtype | None:
    """Autocast's rules change between releases, so PyTorch is asked, on a few cells."""
    tensors = [
        dtype and torch.ones([2] * n, dtype=dtype, device="cpu")
        for n, dtype in zip(axes, dtypes, strict=True)
    ]
    try:
        return in_pytorch(operator, *tensors).dtype
    except RuntimeError:
        return None


def _result_layout(name: str, call: OperatorCall, shape: tuple[int, ...]) -> str:
    """`shape` is the result's."""
    volumes = call.operands[: call.volumes]
    planar = all(x.stride() == strides_in(PLANAR, x.shape) for x in volumes)
    if isinstance(call.operator, Convolution):
        weight = call.operands[1]
        if planar and weight.stride() == strides_in(PLANAR, weight.shape):
            return PLANAR
        return _convolution_layout(call.operator, volumes[0], weight)
    if planar:
        return PLANAR
    last = all(x.stride() == strides_in(CHANNELS_LAST, x.shape) for x in volumes)
    plain = all(each[1] > 1 and max(each[2:]) > 1 for each in (shape, *(x.shape for x in volumes)))
    if last and plain and len(shape) > 3 and name in _KEEPING_CHANNELS_LAST:
        return CHANNELS_LAST
    if last and name in ("instance_norm", "softmax", "log_softmax"):
        return PLANAR
    raise DeclinedError(_UNKNOWN_STRIDES)


def _convolution_layout(operator: Convolution, x: Tensor, weight: Tensor) -> str:
    if x.dim() == 3 or (operator.before != operator.after and not operator.transposed):
        raise DeclinedError(_UNKNOWN_STRIDES)
    if x.dtype != weight.dtype:
        weight = weight.detach().to(x.dtype)
    found = internals.convolution_format(x, weight, *convolution_options(operator, x))
    return PLANAR if found == torch.contiguous_format else CHANNELS_LAST
