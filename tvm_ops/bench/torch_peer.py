"""The same pass in PyTorch, written as a user would."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from tvm_ops.workloads.conv import ConvLayer
from tvm_ops.workloads.layer import Layer
from tvm_ops.workloads.volume import VolumeLayer

_KEYWORDS = {
    "stride": "stride", "padding": "padding", "dilation": "dilation", "groups": "groups",
    "output_padding": "output_padding", "ceil_mode": "ceil_mode", "count_include_pad": "count_include_pad",
    "divisor_override": "divisor_override", "output_size": "output_size", "p": "norm_type",
}  # fmt: skip
_MIXED = {"out_dtype", "weight_dtype", "out_layout", "scale"}


def torch_call(layer: Layer, which: str, threads: int) -> Callable[[], Any] | None:
    """None where PyTorch has no single operator for this pass, layout, type or padding."""
    fields = layer.to_json()
    operator = getattr(functional, layer.op.replace("deconv", "conv_transpose"), None)
    if not operator or not isinstance(layer, VolumeLayer) or layer.layout.endswith("c") or _MIXED & {*fields}:
        return None
    torch.set_num_threads(threads)
    idle = {"dilation": (1,) * len(layer.size), "padding": (0,) * len(layer.size)}  # some pools lack these
    options = {
        _KEYWORDS[key]: fields[key] for key in fields.keys() & _KEYWORDS if fields[key] != idle.get(key)
    }
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # PyTorch's ways to decline
        if call := _call(layer, which, functools.partial(operator, **options)):
            call()
        return call
    return None


def _call(layer: VolumeLayer, which: str, operator: Callable[..., Any]) -> Callable[[], Any] | None:
    dtype = getattr(torch, layer.dtype)

    def volume(*shape: int) -> Any:
        if layer.layout == "NDHWC":
            return torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
        return torch.randn(shape, dtype=dtype)

    x, others = volume(layer.batch, layer.in_channels, *layer.size), []
    leaves = {"data": x}
    if isinstance(layer, ConvLayer):
        channels = (layer.out_channels, layer.in_channels)
        filters, inputs = reversed(channels) if layer.transposed else channels
        leaves["weights"] = torch.randn(filters, inputs // layer.groups, *layer.kernel, dtype=dtype)
        others = [leaves["weights"], torch.randn(layer.out_channels, dtype=dtype) if layer.bias else None]
        if which == "forward" and layer.activation:
            slope = 0.0 if layer.activation == "relu" else layer.activation[1]
            return lambda: functional.leaky_relu_(operator(x, *others), slope)
    elif hasattr(layer, "kernel"):
        operator = functools.partial(operator, kernel_size=layer.kernel)
    if which in ("forward", "argmax"):
        return functools.partial(operator, x, *others)
    if which not in leaves:
        return None
    leaf = leaves[which].requires_grad_()
    result = operator(x, *others)
    return functools.partial(torch.autograd.grad, result, leaf, volume(*result.shape), retain_graph=True)
