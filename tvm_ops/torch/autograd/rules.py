"""Each operator but convolution under autograd, by the kernels of its forward and its backward pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import Function

from tvm_ops.graph.across_channels import ChannelNorm, ChannelSoftmax
from tvm_ops.graph.movement import Concatenation, Resampling
from tvm_ops.graph.network import computed_in
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import WHOLE, Activate
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.problem.base import Problem
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import activation_gradient, applied, constant, source
from tvm_ops.torch import internals
from tvm_ops.torch.reference import activated, gradient_from_result, in_full_precision, vjp
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.launch import converted, launch
from tvm_ops.torch.runtime.tensors import needs_grad, volume_operand, volume_spec

WITH_RULES = (
    WindowPooling, AdaptivePooling, ResponseNorm, VolumeNorm, ChannelNorm, ChannelSoftmax, Resampling,
    Activate, Concatenation,
)  # fmt: skip
_SAVES: dict[type, Any] = {ChannelSoftmax: "result", Resampling: "nothing", Concatenation: "nothing"}


@dataclass(frozen=True)
class Rule:
    """The backward kernel takes the gradient, the leading inputs that it has room for, and `extra`.

    Those are the forward kernel's further outputs, or its saved result.
    """

    operator: Any
    forward: Any
    backward: Any
    dtype: torch.dtype  # of the result
    # As PyTorch's own operator does, so that both allow the same edits before the backward pass.
    saves: Literal["inputs", "result", "nothing"] = "inputs"
    slope: float | None = None  # of a leaky ReLU that is fused into a normalisation

    def kernels(self, inputs: Sequence[Any]) -> list[tuple[Problem, str]]:
        return [(self.forward, "auto")] + [(self.backward, "auto")] * needs_grad(*inputs)

    def run(self, inputs: Sequence[Any], event: Event | None = None, resizable: bool = False) -> Any:
        """The result, and then any indices or moments."""
        return _RuleFunction.apply(self, event, resizable, *inputs)

    def in_pytorch(self, *inputs: Any) -> Tensor:
        return activated(in_full_precision(self.operator, *inputs), self.slope)

    def with_affine(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(self.operator, VolumeNorm | ChannelNorm):
            return inputs
        x, gamma, beta, *given = inputs
        gamma = x.new_ones(x.shape[1]) if gamma is None else gamma
        return [x, gamma, x.new_zeros(x.shape[1]) if beta is None else beta, *given]


def rule_for(
    operator: Any, inputs: Sequence[Any], dtype: torch.dtype, layout: str | None = None, slope: Any = None
) -> Rule:
    """It computes in `layout`, or else in its first input's."""
    x = volume_operand(inputs[0])
    x = replace(x, dtype=computed_in(x.dtype), layout=layout or x.layout)
    shapes = tuple(None if each is None else tuple(map(int, each.shape)) for each in inputs)
    return _rule(operator, x, shapes, dtype, slope)


def with_slope(norm: Rule, slope: float) -> Rule:
    return _rule(norm.operator, norm.forward.x, (), norm.dtype, slope)


@functools.lru_cache(4096)
def _rule(operator: Any, x: Any, shapes: tuple[Any, ...], dtype: torch.dtype, slope: float | None) -> Rule:
    """The operand x has the layout and type to compute in. `shapes` are those of all inputs."""
    forward: Any
    if isinstance(operator, Activate):
        return _activation_rule(operator, x, dtype)
    if isinstance(operator, WindowPooling | AdaptivePooling):
        forward = replace(operator.problem(x), indices=operator.kind == "max")
    elif isinstance(operator, ChannelNorm):  # as PyTorch's, its gradient keeps to them if x is edited
        forward = replace(operator.problem(x), moments=True)
    elif isinstance(operator, Concatenation):
        forward = Concat(x.shape[0], tuple(shape[1] for shape in shapes), x.shape[2:], x.dtype)
    else:
        forward = operator.problem(x) if slope is None else operator.problem(x, slope=slope)
    backward = replace(forward, backward=True)
    return Rule(operator, forward, backward, dtype, _SAVES.get(type(operator), "inputs"), slope)


def _activation_rule(operator: Activate, x: Any, dtype: torch.dtype) -> Rule:
    activation, (grad, saved), one = operator.activation, map(source, (0, 1)), constant(1)
    gradient = activation_gradient(grad, saved, activation)
    if activation.kind == "sigmoid":
        gradient = applied("mul", grad, applied("mul", saved, applied("sub", one, saved)))
    elif activation.kind == "tanh":
        gradient = applied("mul", grad, applied("sub", one, applied("mul", saved, saved)))
    forward = Elementwise(
        x.shape[0], x.shape[1], x.shape[2:], *operator.terms(),
        layout=x.layout, dtypes=(x.dtype,), out_dtype=x.dtype,
    )  # fmt: skip
    backward = replace(forward, formula=gradient, spans=(WHOLE,) * 2, dtypes=(x.dtype,) * 2)
    saves_result = activation.kind in ("relu", "sigmoid", "tanh")
    return Rule(operator, forward, backward, dtype, "result" if saves_result else "inputs")


class _RuleFunction(Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, event: Event | None, resizable: bool, *inputs: Any) -> Any:
        y, *extra = launch(rule.forward, *rule.with_affine(inputs), event=event, resizable=resizable)
        ctx.rule, ctx.event = rule, event
        ctx.shapes = [None if each is None else (each.shape, each.dtype) for each in inputs]
        ctx.mark_non_differentiable(*extra)
        ctx.set_materialize_grads(False)
        if y.dtype != rule.dtype:
            y = converted(y, volume_spec(y, rule.forward.outputs[0].layout, rule.dtype))
        ctx.save_for_backward(*inputs * (rule.saves == "inputs"), *extra, *[y] * (rule.saves == "result"))
        return y, *extra

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        saved, rule, needed = ctx.saved_tensors, ctx.rule, ctx.needs_input_grad[3:]
        count = len(needed) * (rule.saves == "inputs")
        if grad is None:
            grads = []
        elif torch.is_grad_enabled() or internals.is_transformed() or internals.is_batched(grad):
            if rule.saves == "result":
                grads = [gradient_from_result(rule.operator, grad, saved[-1])]
            else:  # what saves nothing is linear, so any values do
                inputs = saved[:count] or [torch.zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes]
                grads = vjp(rule.in_pytorch, inputs, needed, grad)
        else:
            extra = saved[count:]
            read = rule.with_affine(saved[:count])[: len(rule.backward.inputs) - 1 - len(extra)]
            grads = launch(rule.backward, grad, *read, *extra, event=ctx.event, backward=True)
        wanted = [each if need else None for each, need in zip(grads, needed, strict=False)]
        return *[None] * 3, *wanted, *[None] * (len(needed) - len(wanted))
