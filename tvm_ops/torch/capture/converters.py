"""Converts a call of PyTorch's to one of our operators, in any of its spellings.

A converter takes the function's name, then its arguments under PyTorch's own names and defaults. It
declines whatever PyTorch would refuse, so that the error is PyTorch's own.
"""

# mypy: allow-untyped-defs

import math
import numbers
from collections.abc import Callable
from operator import index
from typing import Any

import torch
from torch import Tensor

from tvm_ops.graph.across_channels import ChannelNorm, ChannelSoftmax
from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation, Padding, Resampling
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import WHOLE, Activate, Calculate, Prelu, Sum
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.problem.arguments import MAX_STEP
from tvm_ops.problem.formula import applied, source
from tvm_ops.problem.fusion import Activation
from tvm_ops.torch.capture.calls import Linear, OperatorCall, require
from tvm_ops.torch.runtime.tensors import shape_in_3d

_RESIZE_MODES = {
    "nearest": ("floor", "asymmetric"),
    "nearest-exact": ("round_prefer_ceil", "half_pixel"),
    "trilinear": ("linear", "half_pixel"),
}
_PAD_MODES = {"constant": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}


def _rank(x: Any, name: str = "") -> int:
    require(isinstance(x, Tensor) and 3 <= x.dim() <= 5, "it does not work on a batch of volumes")
    require(not name or name[-2] == str(x.dim() - 2), "its input has no batch axis")
    return x.dim() - 2


def _integer(value: Any) -> int:
    require(not isinstance(value, bool | Tensor))
    return index(value)


def _real(value: Any) -> float:
    require(isinstance(value, numbers.Real) and math.isfinite(value))
    return float(value)


def _axes(value: Any, rank: int, least: int) -> Any:
    """One number for each of three axes, where the missing axes take the least that is allowed."""
    given = tuple(map(_integer, value)) if isinstance(value, tuple | list) else (_integer(value),)
    require(len(given) in (1, rank) and least <= min(given) and max(given) <= MAX_STEP)
    return (least,) * (3 - rank) + given * (rank // len(given))


def _conv(name, input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    rank = _rank(input, name)
    require(_rank(weight) == rank and _integer(groups) > 0)
    stride, dilation = _axes(stride, rank, 1), _axes(dilation, rank, 1)
    if isinstance(padding, str) and padding == "same":
        require(stride == (1, 1, 1))
        kernel = (1,) * (3 - rank) + weight.shape[2:]
        totals = [(taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True)]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = _axes(0 if isinstance(padding, str) and padding == "valid" else padding, rank, 0)
    return OperatorCall(Convolution(stride, before, after, dilation, index(groups)), (input, weight, bias))


def _deconv(name, input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    rank = _rank(input, name)
    require(_rank(weight) == rank and _integer(groups) > 0)
    stride, dilation = _axes(stride, rank, 1), _axes(dilation, rank, 1)
    before, extra = _axes(padding, rank, 0), _axes(output_padding, rank, 0)
    require(all(cells < max(steps) for cells, *steps in zip(extra, stride, dilation, strict=True)))
    after = tuple(cells - more for cells, more in zip(before, extra, strict=True))
    return OperatorCall(
        Convolution(stride, before, after, dilation, index(groups), True), (input, weight, bias)
    )


def _convolution(
    _, input, weight, bias, stride, padding, dilation, transposed, output_padding, groups, *flags
):
    if transposed:
        return _deconv("", input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _conv("", input, weight, bias, stride, padding, dilation, groups)


def _window(name, input, kernel_size, stride, padding, ceil_mode):
    rank = _rank(input, name)
    kernel, pads = _axes(kernel_size, rank, 1), _axes(padding, rank, 0)
    require(type(ceil_mode) is bool and all(2 * pad <= taps for pad, taps in zip(pads, kernel, strict=True)))
    return kernel, kernel if stride in (None, [], ()) else _axes(stride, rank, 1), pads, pads


def _max_pool(
    name, input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False
):
    require(not return_indices, "it returns indices")
    window = _window(name, input, kernel_size, stride, padding, ceil_mode)
    return OperatorCall(WindowPooling("max", *window, _axes(dilation, _rank(input), 1), ceil_mode), (input,))


def _avg_pool(
    name,
    input,
    kernel_size,
    stride=None,
    padding=0,
    ceil_mode=False,
    count_include_pad=True,
    divisor_override=None,
):
    window = _window(name, input, kernel_size, stride, padding, ceil_mode)
    divisor = None if divisor_override is None else _integer(divisor_override)
    require(divisor != 0 and type(count_include_pad) is bool)
    require(input.dim() < 5 or all(taps <= n for taps, n in zip(window[0], input.shape[2:], strict=True)))
    return OperatorCall(
        WindowPooling("avg", *window, (1, 1, 1), ceil_mode, count_include_pad, divisor), (input,)
    )


def _adaptive_pool(name, input, output_size, return_indices=False):
    rank = _rank(input, name)
    require(not return_indices, "it returns indices")
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    require(len(sizes) == rank and (rank > 1 or sizes[0] is not None))
    kept = [cells if out is None else out for cells, out in zip(input.shape[2:], sizes, strict=True)]
    return OperatorCall(AdaptivePooling(name.split("_")[1], _axes(kept, rank, 1)), (input,))


def _response_norm(_, input, size, alpha=1e-4, beta=0.75, k=1.0):
    require(_rank(input) and _integer(size) > 0)
    return OperatorCall(ResponseNorm(index(size), _real(alpha), _real(beta), _real(k)), (input,))


def _group_norm(_, input, num_groups, weight=None, bias=None, eps=1e-5, cudnn_enabled=True):
    require(_rank(input) and input.numel() > input.shape[0] * _integer(num_groups) and _real(eps) > 0)
    return OperatorCall(VolumeNorm(index(num_groups), "item", float(eps)), (input, weight, bias))


def _channel_norm(
    name, input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled=True
):
    require(_rank(input) and _real(eps) > 0 and type(training) is bool)
    channels, operands, running = input.shape[1], (input, weight, bias), (running_mean, running_var)
    tracked = running_mean is not None or running_var is not None
    if tracked or not training:
        require(all(each.shape == (channels,) and not each.requires_grad for each in running))
    if not training:
        return OperatorCall(VolumeNorm(channels, "given", float(eps)), (*operands, *running))
    if name == "instance_norm":
        require(not tracked, "it tracks running statistics of single items")
        return _group_norm(name, input, channels, weight, bias, eps)
    require(input.numel() > channels)
    update = (*running, _real(momentum)) if tracked else ()
    return OperatorCall(VolumeNorm(channels, "batch", float(eps)), operands, running=update)


def functional_norm(
    name, input, running_mean, running_var, weight, bias, momentum, eps, training=None, use_input_stats=None
):
    """torch.nn.functional has its own order, and passes on all that follows the statistics by name."""
    training = use_input_stats if name == "instance_norm" else training
    return _channel_norm(name, input, weight, bias, running_mean, running_var, training, momentum, eps)


def _activation(input, inplace, kind, alpha=0.0):
    _rank(input)
    return OperatorCall(Activate(Activation(kind, _real(alpha))), (input,), in_place=bool(inplace))


def _plain_activation(name, input, inplace=False):
    return _activation(input, inplace, name)


def _elu(name, input, alpha=1.0, scale=1, input_scale=1, inplace=False):
    require(scale == input_scale == 1)
    return _activation(input, inplace, name, alpha)


def _gelu(name, input, approximate="none"):
    require(approximate in ("none", "tanh"))
    return _activation(input, False, name if approximate == "none" else "gelu_tanh")


def _softmax(name, input, dim, dtype=None, _stacklevel=None):
    require(_integer(dim) in (1, -1 - _rank(input)), "it works along another axis than the channels")
    require(dtype is None, "it changes the type")
    return OperatorCall(ChannelSoftmax(name == "log_softmax"), (input,))


def _layer_norm(_, input, normalized_shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True):
    last = 2 <= input.dim() <= 5 and list(normalized_shape) == [input.shape[-1]]
    require(last and _real(eps) > 0, "it does not work on the last axis of a batch")
    return OperatorCall(ChannelNorm(float(eps)), (input, weight, bias), channels_come_last=True)


def _linear(_, input, weight, bias=None):
    require(2 <= input.dim() <= 5 and weight.dim() == 2, "it does not work on the last axis of a batch")
    return OperatorCall(Linear(), (input, weight, bias), channels_come_last=True)


def _interpolate(
    _,
    input,
    size=None,
    scale_factor=None,
    mode="nearest",
    align_corners=None,
    recompute_scale_factor=None,
    antialias=False,
):
    require(_rank(input) == 3 and mode in _RESIZE_MODES and not antialias, "we have no kernel for its mode")
    require((size is None) != (scale_factor is None) and (align_corners is None or mode == "trilinear"))
    scales = (0.0, 0.0, 0.0)
    if size is None:
        factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * 3
        size = [
            math.floor(cells * _real(factor)) for cells, factor in zip(input.shape[2:], factors, strict=True)
        ]
        # PyTorch's shortcuts for equal and doubled sizes ignore a scale that is not exactly their ratio.
        exact = all(out == cells * k for out, cells, k in zip(size, input.shape[2:], factors, strict=True))
        require(exact or recompute_scale_factor, "its scale does not give a whole number of cells")
        scales = scales if recompute_scale_factor or align_corners else tuple(map(float, factors))
    else:
        require(not recompute_scale_factor and (not isinstance(size, tuple | list) or len(size) == 3))
    rounding, coordinates = ("linear", "align_corners") if align_corners else _RESIZE_MODES[mode]
    size = tuple(map(_integer, size if isinstance(size, tuple | list) else [size] * 3))
    require(min(size) > 0 and input.dtype != torch.float64)
    return OperatorCall(Resampling(size, rounding, coordinates, scales, True), (input,))


def _upsample_nearest(_, input, output_size, scale_factors=None):
    return _interpolate(_, input, output_size, scale_factors)


def _upsample_trilinear(_, input, output_size, align_corners, scale_factors=None):
    return _interpolate(_, input, output_size, scale_factors, "trilinear", align_corners)


def _pad(_, input, pad, mode="constant", value=None):
    rank, amounts = _rank(input), list(map(_integer, pad))
    require(mode in _PAD_MODES and len(amounts) % 2 == 0 and 0 < len(amounts) <= 2 * rank)
    amounts = [*amounts, 0, 0, 0, 0][:6]
    before, after = tuple(amounts[4::-2]), tuple(amounts[5::-2])
    sizes = (1,) * (3 - rank) + input.shape[2:]
    if mode == "constant":
        require(all(min(a, 0) + min(b, 0) + n > 0 for a, b, n in zip(before, after, sizes, strict=True)))
    else:
        within = mode == "replicate" or all(
            max(a, b) < n for a, b, n in zip(before, after, sizes, strict=True)
        )
        require(within and not value and len(pad) == 2 * rank and min(amounts) >= 0)
    return OperatorCall(Padding(before, after, _PAD_MODES[mode], _real(value or 0)), (input,))


def _leaky_relu(name, input, negative_slope=0.01, inplace=False):
    require(negative_slope != 0)  # which is not ReLU at minus infinity
    return _activation(input, inplace, name, negative_slope)


def _prelu(_, input, weight):
    _rank(input)
    return OperatorCall(Prelu(), (input, weight))


def _arithmetic(name, input, other, alpha=None):
    volumes = isinstance(other, Tensor) and _rank(input) == other.dim() - 2
    require(
        volumes and (alpha is None or (name != "mul" and type(alpha) is int and alpha == 1)),
        "it takes a number",
    )
    if name == "add" and input.shape == other.shape:
        return OperatorCall(Sum(), (input, other), 2)
    shapes = [shape_in_3d(each.shape) for each in (input, other)]
    spans = tuple(
        "".join(axis for axis, cells, *both in zip(WHOLE, shape, *shapes, strict=True) if cells == max(both))
        for shape in shapes
    )
    return OperatorCall(Calculate(applied(name, source(0), source(1)), spans), (input, other), 2)


def _cat(_, tensors, dim=0):
    (rank,) = {_rank(each) for each in tensors}
    require(_integer(dim) in (1, -1 - rank), "it joins along another axis than the channels")
    return OperatorCall(Concatenation(), tuple(tensors), len(tensors))


def _dropout(name, input, p=0.5, training=True, inplace=False, train=None):
    idle = 0 <= _real(p) <= 1 and (not p or not (training if train is None else train))
    require(idle and (name == "dropout" or input.dim() == 5), "we have no such kernel")
    return OperatorCall(None, (input,))


def _contiguous(_, input, memory_format=torch.contiguous_format):
    require(memory_format in (torch.contiguous_format, 0), "it changes the layout")
    return OperatorCall(None, (input,))


def _as_tensor(_, data):
    require(_rank(data) and torch.get_default_device().type == "cpu", "it changes the device")
    return OperatorCall(None, (data,))


def _float(_, input):
    return _to(_, input, torch.float32)


def _to(_, input, target):
    if isinstance(target, Tensor):
        require(target.is_cpu and target.layout == input.layout, "it changes the device")
        target = target.dtype
    require(target in (input.dtype, input.device, "cpu"), "it changes the type")
    return OperatorCall(None, (input,))


_RANKED: dict[str, Callable[..., OperatorCall]] = {
    "conv#d": _conv, "conv_transpose#d": _deconv, "avg_pool#d": _avg_pool, "max_pool#d": _max_pool,
    "adaptive_avg_pool#d": _adaptive_pool, "adaptive_max_pool#d": _adaptive_pool,
}  # fmt: skip
CONVERTERS: dict[str, Callable[..., OperatorCall]] = {
    **{name.replace("#", rank): converter for name, converter in _RANKED.items() for rank in "123"},
    "convolution": _convolution, "_convolution": _convolution, "local_response_norm": _response_norm,
    "group_norm": _group_norm, "instance_norm": _channel_norm, "batch_norm": _channel_norm,
    **dict.fromkeys(("relu", "silu", "sigmoid", "tanh"), _plain_activation),
    "leaky_relu": _leaky_relu, "prelu": _prelu, "elu": _elu, "gelu": _gelu,
    "softmax": _softmax, "log_softmax": _softmax, "layer_norm": _layer_norm, "linear": _linear,
    "add": _arithmetic, "sub": _arithmetic, "mul": _arithmetic, "cat": _cat, "concat": _cat, "pad": _pad,
    "interpolate": _interpolate, "upsample_nearest3d": _upsample_nearest,
    "upsample_trilinear3d": _upsample_trilinear,
    "dropout": _dropout, "dropout3d": _dropout, "feature_dropout": _dropout,
    "contiguous": _contiguous, "float": _float, "to": _to, "type_as": _to, "as_tensor": _as_tensor,
}  # fmt: skip
