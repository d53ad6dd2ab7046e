"""Runs one operator eagerly and under autograd, as training needs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.network import computed_in
from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.torch import internals
from tvm_ops.torch.autograd.convolution import Contraction, ConvolutionContext, kernels_of
from tvm_ops.torch.autograd.rules import Rule, rule_for
from tvm_ops.torch.reference import gradient_from_result, vjp
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.launch import converted, launch, programs_for
from tvm_ops.torch.runtime.tensors import dtype_name, needs_grad, volume_operand, volume_spec, weight_operand


@functools.lru_cache(4096)
def _conv_problem(
    operator: Convolution, x: Operand, weight: Operand, biased: bool, dtype: str, layout: str, ending: Any
) -> Conv:
    shape = operator.shape(x.shape, weight.shape)
    y = Operand("y", shape, dtype, layout if shape[1] > 1 else "NCDHW")
    epilogue = Epilogue(computed_in(x.dtype) if biased else None, activation=ending)
    return operator.problem(x, weight, y, epilogue=epilogue)


class ConvolutionCall:
    """One call of a convolution. Only one that needs no gradient can take an `activation`."""

    def __init__(
        self,
        operator: Convolution,
        inputs: Sequence[Any],
        dtype: torch.dtype,
        layout: str,
        activation: Activation | None = None,
    ) -> None:
        x, weight, bias = inputs
        self.operator, self.inputs = operator, inputs
        operands = (volume_operand(x), weight_operand(weight), bias is not None)
        self.problem = _conv_problem(operator, *operands, dtype_name(dtype), layout, activation)

    @property
    def kernels(self) -> list[tuple[Problem, str]]:
        return kernels_of(self.problem, self.operator.algorithm, *map(needs_grad, self.inputs))

    def run(self, event: Event | None = None, resizable: bool = False) -> tuple[Tensor, ...]:
        context = ConvolutionContext(self.operator, event, resizable)
        return (Contraction.apply(*self.inputs, self.problem, context, False),)


class RuleCall:
    """One call of an operator that has a rule. It computes in `layout`, or else in its first input's."""

    def __init__(
        self, operator: Any, inputs: Sequence[Any], dtype: Any, layout: str | None = None, slope: Any = None
    ) -> None:
        x = volume_operand(inputs[0])
        x = replace(x, dtype=computed_in(x.dtype), layout=layout or x.layout)
        shapes = tuple(None if each is None else tuple(map(int, each.shape)) for each in inputs)
        self.rule, self.inputs, self.dtype = rule_for(operator, x, shapes, slope), inputs, dtype

    @property
    def kernels(self) -> list[tuple[Problem, str]]:
        return [(self.rule.forward, "auto")] + [(self.rule.backward, "auto")] * needs_grad(*self.inputs)

    def run(self, event: Event | None = None, resizable: bool = False) -> tuple[Tensor, ...]:
        """The result, and then any indices or moments."""
        return _RuleFunction.apply(self.rule, self.dtype, event, resizable, *self.inputs)


def fuse_activation(y: Tensor, slope: float, is_intact: Callable[[], bool]) -> None:
    """A leaky ReLU in place, on a normalisation's result that nothing has read. Raises UnavailableError.

    The normalisation's backward kernel takes on its gradient, which saves a pass over memory. It finds y's
    signs from its own inputs, so only if `is_intact` says then that neither those nor y can have been edited.
    """
    rule = rule_for(y.grad_fn.rule.operator, y.grad_fn.rule.forward.x, (), slope)
    programs_for((rule.backward, "auto"))
    _FusedActivation.apply(y, y.grad_fn, rule, is_intact)


class _FusedActivation(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, node: Any, rule: Rule, is_intact: Any) -> Tensor:
        ctx.node, ctx.is_intact, ctx.fused, ctx.unfused = node, is_intact, rule, node.rule
        ctx.mark_dirty(y)
        ctx.save_for_backward(y)
        return functional.leaky_relu_(y, rule.slope) if rule.slope else y.relu_()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (y,), intact, slope = ctx.saved_tensors, ctx.is_intact(), ctx.fused.slope
        ctx.node.rule = ctx.fused if intact else ctx.unfused
        if not intact and slope:
            grad = torch.ops.aten.leaky_relu_backward(grad, y, slope, True)
        elif not intact:
            grad = torch.ops.aten.threshold_backward(grad, y, 0)
        return grad, None, None, None


class _RuleFunction(Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, dtype: Any, event: Event | None, resizable: bool, *inputs: Any) -> Any:
        y, *extra = rule.results(functools.partial(launch, event=event, resizable=resizable), inputs)
        ctx.rule, ctx.event = rule, event
        ctx.shapes = [None if each is None else (each.shape, each.dtype) for each in inputs]
        ctx.mark_non_differentiable(*extra)
        ctx.set_materialize_grads(False)
        if y.dtype != dtype:
            y = converted(y, volume_spec(y, rule.forward.outputs[0].layout, dtype))
        ctx.save_for_backward(*inputs * (rule.saves == "inputs"), *extra, *[y] * (rule.saves == "result"))
        return y, *extra

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        saved, rule, needed = ctx.saved_tensors, ctx.rule, ctx.needs_input_grad[4:]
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
            run = functools.partial(launch, event=ctx.event, backward=True)
            grads = rule.gradients(run, grad, saved[:count], saved[count:])
        wanted = [each if need else None for each, need in zip(grads, needed, strict=False)]
        return *[None] * 4, *wanted, *[None] * (len(needed) - len(wanted))
