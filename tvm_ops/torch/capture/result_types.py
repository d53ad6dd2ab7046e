"""The type and the layout that PyTorch would give a call's result."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Padding, Resampling
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.machine import cpu
from tvm_ops.torch import internals
from tvm_ops.torch.capture.calls import DeclinedError, OperatorCall
from tvm_ops.torch.reference import convolution_options, in_pytorch
from tvm_ops.torch.runtime.tensors import strides_in

_ONES = (1, 1, 1)


def result_dtype(call: OperatorCall) -> torch.dtype:
    dtypes = tuple([None if each is None else each.dtype for each in call.operands])
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    found = {*dtypes, autocast} - {None}
    if found == {torch.float32} or found == {torch.float64}:
        return found.pop()
    if not found <= {torch.float32, torch.bfloat16}:
        raise DeclinedError(f"it computes in {' and '.join(sorted(map(str, found)))}")
    if "amx_bf16" in cpu.flags():
        raise DeclinedError("PyTorch's own bfloat16 kernels use this CPU's AMX, and ours do not")
    axes = tuple([0 if each is None else each.dim() for each in call.operands])
    if dtype := _tried(_smallest(call.operator), axes, dtypes, autocast):
        return dtype
    raise DeclinedError("PyTorch refuses its mix of types")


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


def result_layout(name: str, call: OperatorCall, shape: tuple[int, ...]) -> str:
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
    raise DeclinedError("we cannot tell the strides that PyTorch gives its result")


_KEEPING_CHANNELS_LAST = {
    "group_norm", "batch_norm", "relu", "leaky_relu", "prelu", "elu", "gelu", "silu", "sigmoid", "tanh",
    "add", "sub", "mul", "cat", "concat", "max_pool2d", "max_pool3d", "avg_pool2d", "interpolate",
}  # fmt: skip


def _convolution_layout(operator: Convolution, x: Tensor, weight: Tensor) -> str:
    if x.dim() == 3 or (operator.before != operator.after and not operator.transposed):
        raise DeclinedError("we cannot tell the strides that PyTorch gives its result")
    if x.dtype != weight.dtype:
        weight = weight.detach().to(x.dtype)
    found = internals.convolution_format(x, weight, *convolution_options(operator, x))
    return PLANAR if found == torch.contiguous_format else CHANNELS_LAST
