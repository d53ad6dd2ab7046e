"""Recognises the operators that we can run, in any of their spellings.

A reader takes the operator's name, then its arguments under PyTorch's own names and defaults. Any of them
may be a node, so they have no types to declare.
"""

# mypy: allow-untyped-defs

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tvm_ops.torch import steps
from tvm_ops.torch.facts import UNKNOWN, name_of, value_of
from tvm_ops.torch.launch import layer_of, volume_fields
from tvm_ops.workloads.layer import Layer


class Declined(Exception):
    """Its message is the reason."""


@dataclass
class Operation:
    """A call of the function `kind` of steps.py, or an "activation" or "add" that may be fused into one."""

    kind: str
    args: tuple[Any, ...]
    options: dict[str, Any]


def _conv(name, input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, **extra):
    windows = {"stride": stride, "padding": padding, "dilation": dilation} | extra
    return Operation("conv", (input, weight, bias), {"op": name, "groups": groups, **windows})


def _deconv(name, input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    name = name.replace("conv_transpose", "deconv")
    return _conv(name, input, weight, bias, stride, padding, dilation, groups, output_padding=output_padding)


def _convolution(
    _, input, weight, bias, stride, padding, dilation, transposed, output_padding, groups, *flags
):
    name = f"{'deconv' if transposed else 'conv'}{_volume(input).dim() - 2}d"
    extra = {"output_padding": output_padding} if transposed else {}
    return _conv(name, input, weight, bias, stride, padding, dilation, groups, **extra)


def _pool(name, input, kernel_size, stride, **options):
    return Operation(
        "pool", (input,), {"op": name, "kernel": kernel_size, "stride": stride or None, **options}
    )


def _max_pool(
    name, input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False
):
    if return_indices or name.endswith("indices"):
        raise Declined("it returns indices")
    return _pool(name, input, kernel_size, stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode)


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
    counts = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _pool(name, input, kernel_size, stride, padding=padding, ceil_mode=ceil_mode, **counts)


def _adaptive_pool(name, input, output_size, return_indices=False):
    return Operation("pool", (input,), {"op": name, "output_size": output_size})


def _lrn(_, input, size, alpha=1e-4, beta=0.75, k=1.0):
    return Operation("pool", (input,), {"op": "lrn", "window": size, "alpha": alpha, "beta": beta, "k": k})


def _group_norm(_, input, num_groups, weight=None, bias=None, eps=1e-5, cudnn_enabled=True):
    return Operation(
        "normalize", (input, weight, bias), {"groups": num_groups, "statistics": "item", "eps": eps}
    )


def _channel_norm(
    name, input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled=True
):
    running = () if running_mean is None else (running_mean, running_var)
    statistics = "given" if not training else "batch" if name == "batch_norm" else "item"
    if running and statistics == "item":
        raise Declined("it tracks running statistics of single items")
    options = {"groups": _volume(input).shape[1], "statistics": statistics, "eps": eps}
    return Operation("normalize", (input, weight, bias), options | {"running": running, "momentum": momentum})


def _functional_norm(name, input, running_mean, running_var, weight, bias, training, momentum, eps):
    return _channel_norm(name, input, weight, bias, running_mean, running_var, training, momentum, eps)


def _relu(name, input, negative_slope=0.01, inplace=False):
    return Operation("activation", (input,), {"slope": 0.0 if name == "relu" else negative_slope})


def _prelu(_, input, weight):
    return Operation("activation", (input,), {"slopes": weight})


def _add(_, input, other, alpha=1):
    if alpha != 1 or _volume(input).shape != _volume(other).shape:
        raise Declined("it scales or broadcasts")
    return Operation("add", (input, other), {})


def _cat(_, tensors, dim=0):
    if not isinstance(tensors, list | tuple) or any(dim not in (1, 1 - _volume(t).dim()) for t in tensors):
        raise Declined("it joins along another axis than the channels")
    return Operation("concat", tuple(tensors), {})


_RANKED: dict[str, Callable[..., Operation]] = {
    "conv#d": _conv, "conv_transpose#d": _deconv,
    "avg_pool#d": _avg_pool, "max_pool#d": _max_pool, "max_pool#d_with_indices": _max_pool,
    "adaptive_avg_pool#d": _adaptive_pool, "adaptive_max_pool#d": _adaptive_pool,
}  # fmt: skip
READERS: dict[str, Callable[..., Operation]] = {
    **{name.replace("#", rank): reader for name, reader in _RANKED.items() for rank in "123"},
    "convolution": _convolution, "_convolution": _convolution, "local_response_norm": _lrn,
    "group_norm": _group_norm, "instance_norm": _channel_norm, "batch_norm": _channel_norm,
    "relu": _relu, "leaky_relu": _relu, "prelu": _prelu, "add": _add, "cat": _cat, "concat": _cat,
}  # fmt: skip


def _volume(argument: Any) -> Tensor:
    value = value_of(argument)
    if value is UNKNOWN:
        raise Declined("its shapes depend on the data")
    if not isinstance(value, Tensor) or not 3 <= value.dim() <= 5 or not value.numel():
        raise Declined("it does not work on a batch of volumes, or the batch is empty")
    return value


def _hashable(value: Any) -> Any:
    """PyTorch reads a list of one number as that number on every axis."""
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else tuple(value)


def read(node: fx.Node) -> Operation:
    """Raises Declined."""
    name, target, args, kwargs = name_of(node), node.target, node.args, node.kwargs
    if not (reader := READERS.get(name)):
        raise Declined("we have no such kernel")
    if reader is _channel_norm and inspect.isfunction(target):  # torch.nn.functional has its own order
        bound = inspect.signature(target).bind(*args, **kwargs)
        bound.apply_defaults()
        reader, args, kwargs = _functional_norm, bound.args, {}
    try:
        operation = reader(name, *args, **kwargs)
    except TypeError:
        raise Declined("it is called with arguments that we do not know") from None
    operation.options = {key: _hashable(value) for key, value in operation.options.items()}
    _check(operation, _volume(node))
    return operation


def _check(operation: Operation, result: Tensor) -> None:
    x, options = _volume(operation.args[0]), dict(operation.options)
    tensors = [*operation.args, *options.pop("running", ()), options.pop("slopes", None)]
    values = [value_of(each) for each in tensors if each is not None]
    computed: list[fx.Node] = []
    fx.map_arg(options, computed.append)
    if computed or not all(isinstance(value, Tensor) for value in values):
        raise Declined("its options or shapes depend on the data")
    if not all(value.is_cpu and value.layout == torch.strided for value in values):
        raise Declined("its tensors are not dense and on the CPU")
    if result.dtype not in (torch.float32, torch.float64) or any(
        each.dtype != result.dtype for each in values
    ):
        raise Declined(f"it computes in {result.dtype}, not in float32 or float64 throughout")
    if options.get("op", "lrn") != "lrn" and x.dim() - 2 != int(options["op"][-2]):
        raise Declined("its input has no batch axis")
    try:
        if operation.kind == "conv":
            steps.conv_layer(x, values[1], **options)
        elif operation.kind == "pool":
            layer_of(Layer.by_op[options["op"]], **volume_fields(x), **options)
    except (TypeError, ValueError) as error:
        raise Declined(str(error)) from None
