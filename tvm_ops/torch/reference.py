"""Each operator by PyTorch's own functions, which are differentiable in every order and mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tvm_ops.graph.across_channels import ChannelNorm, ChannelSoftmax
from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation, Padding, Resampling
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import Activate, Calculate, Prelu, Sum
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.problem.formula import folded
from tvm_ops.problem.fusion import Activation


def _ranked(name: str, x: Tensor) -> Any:
    return getattr(functional, f"{name}{x.dim() - 2}d")


def _on_axes(x: Tensor, *options: Sequence[Any]) -> list[Sequence[Any]]:
    return [each[2 - x.dim() :] for each in options]


def _pads(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [cells for pair in reversed(list(zip(before, after, strict=True))) for cells in pair]


def in_pytorch(operator: Any, x: Tensor, *others: Any) -> Tensor:
    match operator:
        case Convolution():
            return _convolved(operator, x, *others)
        case VolumeNorm(statistics="item"):
            return torch.group_norm(x.contiguous(), operator.groups, *others, operator.eps)
        case VolumeNorm():
            gamma, beta, mean, variance = (*others, None, None)[:4]
            return torch.batch_norm(x, gamma, beta, mean, variance, mean is None, 0.0, operator.eps, False)
        case ChannelNorm():
            gamma, beta = others
            return torch.layer_norm(x.movedim(1, -1), x.shape[1:2], gamma, beta, operator.eps).movedim(-1, 1)
        case ResponseNorm(window, alpha, beta, bias):
            return functional.local_response_norm(x, window, alpha, beta, bias)
        case ChannelSoftmax():
            return x.log_softmax(1) if operator.log else x.softmax(1)
        case WindowPooling():
            return _pooled(operator, x)
        case AdaptivePooling():
            return _ranked(f"adaptive_{operator.kind}_pool", x)(x, *_on_axes(x, operator.size))
        case Activate(Activation(kind="gelu_tanh")):
            return functional.gelu(x, approximate="tanh")
        case Activate(Activation(kind=kind, alpha=alpha)):
            return getattr(functional, kind)(x, *[alpha] * (kind in ("leaky_relu", "elu")))
        case Prelu():
            return torch.prelu(x, *others)
        case Sum():
            return torch.add(x, *others)
        case Calculate(formula):
            return folded(formula, (x, *others), torch.tensor, lambda name, *of: getattr(torch, name)(*of))
        case Concatenation():
            return torch.cat((x, *others), 1)
        case Resampling(size, mode="linear"):
            aligned = operator.coordinates == "align_corners"
            return functional.interpolate(x, size, mode="trilinear", align_corners=aligned)
        case Resampling(size, mode):
            return functional.interpolate(x, size, mode="nearest" if mode == "floor" else "nearest-exact")
        case Padding(before, after, mode, value):
            mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
            return functional.pad(x, _pads(*_on_axes(x, before, after)), mode, value)
    raise TypeError(f"PyTorch has no counterpart of {operator}")


def convolution_options(operator: Convolution, x: Tensor) -> tuple[Any, ...]:
    """The arguments of torch.convolution after the bias."""
    stride, gap, before, after = _on_axes(
        x, operator.stride, operator.dilation, operator.before, operator.after
    )
    extra = [first - last for first, last in zip(before, after, strict=True)]
    return stride, before, gap, operator.transposed, extra, operator.groups


def _convolved(operator: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    stride, before, gap, transposed, extra, groups = convolution_options(operator, x)
    if transposed:
        return _ranked("conv_transpose", x)(x, weight, bias, stride, before, extra, groups, gap)
    if any(extra):
        x, before = functional.pad(x, _pads(before, *_on_axes(x, operator.after))), [0]
    return _ranked("conv", x)(x, weight, bias, stride, before, gap, groups)


def _pooled(operator: WindowPooling, x: Tensor) -> Tensor:
    *window, gap = _on_axes(x, operator.kernel, operator.stride, operator.before, operator.dilation)
    if operator.kind == "max":
        return _ranked("max_pool", x)(x, *window, gap, operator.ceil_mode)
    if operator.kind == "lp":
        raise RuntimeError("Lp pooling has only a first derivative, in reverse mode")
    if x.dim() == 3:  # avg_pool1d takes no divisor
        return _pooled(operator, x.unsqueeze(2)).squeeze(2)
    return _ranked("avg_pool", x)(x, *window, operator.ceil_mode, operator.counts_padding, operator.divisor)


def activated(y: Tensor, slope: float | None) -> Tensor:
    return y if slope is None else functional.leaky_relu(y, slope) if slope else y.relu()


def gradient_from_result(operator: Any, grad: Tensor, y: Tensor) -> Tensor:
    """For the operators of which autograd keeps only the result."""
    if isinstance(operator, ChannelSoftmax):
        return grad - y.exp() * grad.sum(1, True) if operator.log else y * (grad - (grad * y).sum(1, True))
    if operator.activation.kind == "relu":
        return torch.where(y <= 0, 0, grad)
    return grad * y * (1 - y) if operator.activation.kind == "sigmoid" else grad * (1 - y * y)


def in_full_precision(operator: Any, *inputs: Tensor | None) -> Tensor:
    """As our kernels compute it: 16-bit operands count as float32, and autocast plays no part."""
    with torch.autocast("cpu", enabled=False):
        narrow = (torch.bfloat16, torch.float16)
        return in_pytorch(
            operator, *(t.float() if t is not None and t.dtype in narrow else t for t in inputs)
        )


def vjp(
    function: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of function(*inputs), which have a history themselves if grad mode is on."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, or autograd would also follow the paths by which one input depends on another.
        inputs = [
            (each.view_as(each) if each.requires_grad else each.detach().requires_grad_()) if need else each
            for each, need in zip(inputs, needed, strict=True)
        ]
        y = function(*inputs)
    wanted = [each for each, need in zip(inputs, needed, strict=True) if need]
    grads = iter(torch.autograd.grad(y, wanted, grad.to(y.dtype), create_graph=differentiable))
    return [next(grads) if need else None for need in needed]
