"""Each kind of kernel as a differentiable function."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from tvm_ops.problem.concat import Concat
from tvm_ops.problem.normalize import Normalize
from tvm_ops.torch.launch import forget_packed, kernel, launch, layer_of, log, size_in_3d, volume_fields
from tvm_ops.torch.tensors import dtype_name, layout_of
from tvm_ops.workloads.channelwise import ReorderLayer
from tvm_ops.workloads.conv import ConvLayer
from tvm_ops.workloads.layer import Layer

_replaced = functools.lru_cache(4096)(replace)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def _logged(backward: Callable[..., Any]) -> Any:
    """Books a backward pass's kernels to the layer that ran forward."""

    def run(ctx: Any, *grads: Tensor) -> Any:
        token = log.set(ctx.log)
        try:
            return backward(ctx, *grads)
        finally:
            log.reset(token)

    return staticmethod(run)


def _keep(ctx: Any, layer: Any, *tensors: Tensor | None) -> None:
    ctx.layer, ctx.log = layer, log.get()
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, y: Tensor, grad: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
    """The gradients of a function's leading `inputs`, which can themselves be differentiated."""
    needed = ctx.needs_input_grad[: len(inputs)]
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=True) if wanted else ())
    return [next(grads) if need else None for need in needed]


class _Contraction(Function):
    """A convolution's gradient pass. Its own gradients are the other two contractions."""

    @staticmethod
    def forward(ctx: Any, grad_y: Tensor, other: Tensor, layer: ConvLayer, which: str) -> Tensor:
        _keep(ctx, layer, grad_y, other)
        ctx.which = which
        x_first = which == "weights" and not layer.transposed
        return launch(layer, which, *((other, grad_y) if x_first else (grad_y, other)))[0]

    @_logged
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_y, other = ctx.saved_tensors
        x, weight = (grad, other) if ctx.which == "data" else (other, grad)
        opposite = "weights" if ctx.which == "data" else "data"
        return (
            Convolution.apply(x, weight, None, ctx.layer) if ctx.needs_input_grad[0] else None,
            _Contraction.apply(grad_y, grad, ctx.layer, opposite) if ctx.needs_input_grad[1] else None,
            None,
            None,
        )


class Convolution(Function):
    """A fused activation's slope may not be negative, since its gradient is read from y's sign."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: ConvLayer) -> Tensor:
        learning = ctx.needs_input_grad[1]  # then the weight is about to change, and is packed in scratch
        if learning:
            forget_packed(weight)
        (y,) = launch(
            layer, "forward", x, weight, *([] if bias is None else [bias]), keep_packed=not learning
        )
        _keep(ctx, layer, x if learning else None, weight, y if layer.activation else None)
        return y

    @_logged
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, y), layer = ctx.saved_tensors, ctx.layer
        if layer.activation == "relu":
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        elif layer.activation:
            grad = torch.ops.aten.leaky_relu_backward(grad, y, layer.activation[1], True)
        layout = layout_of(grad, layer.out_layout or layer.layout)
        layer = _replaced(layer, out_layout=layout, bias=False, activation=None)
        grad_bias = None
        if ctx.needs_input_grad[2]:
            summed = (0, *range(2, grad.dim()))
            grad_bias = grad.sum(summed) if needs_grad(grad) else launch(layer, "bias", grad)[0]
        return (
            _Contraction.apply(grad, weight, layer, "data") if ctx.needs_input_grad[0] else None,
            _Contraction.apply(grad, x, layer, "weights") if ctx.needs_input_grad[1] else None,
            grad_bias,
            None,
        )


class _PoolGradient(Function):
    """The gradient of max or average pooling, which is linear in grad_y."""

    @staticmethod
    def forward(ctx: Any, grad_y: Tensor, layer: Layer, *indices: Tensor) -> Tensor:
        _keep(ctx, layer, *indices)
        return launch(layer, "data", grad_y, *indices)[0]

    @_logged
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not ctx.saved_tensors:
            return Pooling.apply(grad, ctx.layer)[0], None
        (indices,) = ctx.saved_tensors
        return grad.flatten(2).gather(2, indices.flatten(2).clamp(min=0)).view(indices.shape), None, None


class Pooling(Function):
    """Max pooling gives (y, indices) and average pooling (y,)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Layer) -> Any:
        y, *indices = launch(layer, "argmax" if "argmax" in layer.all_passes else "forward", x)
        _keep(ctx, layer, *indices)
        ctx.mark_non_differentiable(*indices)
        ctx.set_materialize_grads(False)
        return y, *indices

    @_logged
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        return None if grad is None else _PoolGradient.apply(grad, ctx.layer, *ctx.saved_tensors), None


class Nonlinear(Function):
    """Lp pooling and local response normalisation, whose gradient passes read x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Layer) -> Tensor:
        _keep(ctx, layer, x)
        return launch(layer, "forward", x)[0]

    @_logged
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return launch(ctx.layer, "data", grad, *ctx.saved_tensors)[0], None


class Reordering(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: str) -> Tensor:
        ctx.layer, ctx.log = (
            layer_of(ReorderLayer, op="reorder", out_layout=layout, **volume_fields(x)),
            log.get(),
        )
        return launch(ctx.layer, "forward", x)[0]

    @_logged
    def backward(ctx: Any, grad: Tensor) -> Any:
        source = ctx.layer.layout
        return grad if layout_of(grad, source) == source else Reordering.apply(grad, source), None


class Concatenation(Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        first, channels = parts[0], tuple(part.shape[1] for part in parts)
        _keep(ctx, Concat(first.shape[0], channels, size_in_3d(first), dtype_name(first)))
        return launch(kernel(ctx.layer), "run", *parts)[0]

    @_logged
    def backward(ctx: Any, grad: Tensor) -> Any:
        if needs_grad(grad):
            return grad.split(ctx.layer.channels, 1)
        return tuple(launch(kernel(_replaced(ctx.layer, backward=True)), "run", grad))


class Normalization(Function):
    """Takes the problem's inputs, with None for those it lacks, and gives its outputs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        residual: Tensor | None,
        problem: Normalize,
        *given: Tensor,
    ) -> Any:
        y, *moments = launch(
            kernel(problem), "run", x, gamma, beta, *given, *[residual] * bool(problem.residual)
        )
        _keep(ctx, problem, x, gamma, beta, *(given or moments), *[y] * problem.gated_by_y)
        ctx.mark_non_differentiable(*moments)
        return y, *moments

    @_logged
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        problem, saved = ctx.layer, ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = _differentiable_gradients(ctx, problem, grad, *saved)
        else:
            residual = problem.residual if problem.gated_by_y else None
            grads = launch(kernel(_replaced(problem, backward=True, residual=residual)), "run", grad, *saved)
        grad_residual = grads[3] if problem.gated_by_y else grad if problem.residual else None
        return *grads[:3], grad_residual, *[None] * (len(ctx.needs_input_grad) - 4)


def _differentiable_gradients(
    ctx: Any, problem: Normalize, grad: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, *rest: Tensor
) -> list[Any]:
    """For create_graph=True, by PyTorch's own operators."""
    if problem.statistics == "item":
        y = functional.group_norm(x.contiguous(), problem.groups, gamma, beta, problem.eps)
    else:
        mean, variance = rest[:2] if problem.statistics == "given" else (None, None)
        y = functional.batch_norm(
            x, mean, variance, gamma, beta, problem.statistics == "batch", eps=problem.eps
        )
    if problem.slope is not None:
        grad = torch.where((rest[2] if problem.gated_by_y else y) > 0, grad, grad * problem.slope)
    return [*_differentiate(ctx, y, grad, x, gamma, beta), grad]
