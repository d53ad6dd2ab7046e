"""A convolution under autograd. The gradients of each of its three contractions are the other two."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.network import computed_in
from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.channelwise import ChannelSum
from tvm_ops.problem.conv import Conv, in_precision
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.torch import internals
from tvm_ops.torch.reference import in_full_precision, vjp
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.launch import converted, is_traced, launch
from tvm_ops.torch.runtime.packing import forget_packed
from tvm_ops.torch.runtime.tensors import dtype_name, needs_grad, spec_of, volume_operand, weight_operand

# Each tensor goes by the contraction that computes it: y is "forward", x is "data", the weight "weights".
_OPERANDS = {"forward": ("data", "weights"), "data": ("forward", "weights"), "weights": ("data", "forward")}


@functools.lru_cache(4096)
def _conv_problem(
    operator: Convolution, x: Operand, weight: Operand, biased: bool, dtype: str, layout: str, ending: Any
) -> Conv:
    shape = operator.shape(x.shape, weight.shape)
    y = Operand("y", shape, dtype, layout if shape[1] > 1 else "NCDHW")
    epilogue = Epilogue(computed_in(x.dtype) if biased else None, activation=ending)
    return operator.problem(x, weight, y, epilogue=epilogue)


@functools.lru_cache(4096)
def _sibling(problem: Conv, contraction: Any) -> Conv:
    return in_precision(replace(problem, contraction=contraction, epilogue=Epilogue()), problem.precision)


@functools.lru_cache(4096)
def _bias_gradient(problem: Conv) -> ChannelSum:
    y: Any = problem.target
    batch, channels = y.shape[:2]
    return ChannelSum(
        batch, channels, y.shape[2:], layout=y.layout, dtype=y.dtype, out_dtype=problem.sum_dtype
    )


class ConvolutionCall:
    """What the contractions of one call share. Only one that needs no gradient can take an `activation`."""

    def __init__(
        self,
        operator: Convolution,
        inputs: Sequence[Any],
        dtype: torch.dtype,
        layout: str,
        activation: Activation | None = None,
    ) -> None:
        x, weight, bias = inputs
        operands = (volume_operand(x), weight_operand(weight), bias is not None)
        self.operator = operator
        self.problem = _conv_problem(operator, *operands, dtype_name(dtype), layout, activation)

    def kernels(self, inputs: Sequence[Any]) -> list[tuple[Problem, str]]:
        """The layer's own, and those of the gradients that are needed: of its source, weight and bias."""
        roles = zip(_OPERANDS[self.problem.contraction], inputs, strict=False)
        gradients = [_sibling(self.problem, role) for role, each in roles if needs_grad(each)]
        found: list[Any] = [(each, self.operator.algorithm) for each in (self.problem, *gradients)]
        return found + [(_bias_gradient(self.problem), "auto")] * needs_grad(inputs[2])

    def run(self, inputs: Sequence[Any], event: Event | None = None, resizable: bool = False) -> Any:
        """The result, in a tuple. It is `resizable` if the model's code gets it as it is."""
        self.event, self.resizable = event, resizable
        return (Contraction.apply(*inputs, self.problem, self, False),)


def _in_pytorch(call: ConvolutionCall, problem: Conv, first: Tensor, second: Tensor) -> Any:
    """Any contraction but the layer's own is a gradient of that one, at any value since it is linear."""
    own, rank = "data" if call.operator.transposed else "forward", first.dim() - 2
    known = dict(zip(_OPERANDS[problem.contraction], (first, second), strict=True))
    spec, convolve = spec_of(problem.outputs[0], rank), functools.partial(in_full_precision, call.operator)
    if problem.contraction == own:
        return convolve(first, second).to(spec.dtype)
    known[problem.contraction] = spec.empty().zero_()
    needed = [role == problem.contraction for role in _OPERANDS[own]]
    return vjp(convolve, [known[role] for role in _OPERANDS[own]], needed, known[own])[needed[1]]


class Contraction(Function):
    """It saves just what PyTorch's convolution does, so that a checkpoint may run that one in its place."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        bias: Any,
        problem: Conv,
        call: ConvolutionCall,
        backward: bool,
    ) -> Tensor:
        ctx.problem, ctx.call = problem, call
        ctx.save_for_backward(first, second)
        learning = ctx.needs_input_grad[1]  # then the weight is about to change, and is packed in scratch
        if learning and not is_traced(second):
            forget_packed(second)
        return launch(
            problem, first, second, *([] if bias is None else [bias]), algorithm=call.operator.algorithm,
            keep_packed=not learning and not backward, event=call.event, backward=backward,
            resizable=call.resizable and not backward,
        )[0]  # fmt: skip

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        problem, call, roles = ctx.problem, ctx.call, _OPERANDS[ctx.problem.contraction]
        unusual = internals.is_transformed() or internals.is_batched(grad)
        if not unusual and not needs_grad(grad):  # one copy serves all three gradients
            grad = converted(grad, spec_of(problem.outputs[0], grad.dim() - 2))
        known = {problem.contraction: grad, **dict(zip(roles, ctx.saved_tensors, strict=True))}
        grads: list[Any] = [None] * len(ctx.needs_input_grad)
        for at, role in enumerate(roles):
            if ctx.needs_input_grad[at]:
                sibling, (first, second) = _sibling(problem, role), (known[each] for each in _OPERANDS[role])
                if unusual:
                    grads[at] = _in_pytorch(call, sibling, first, second)
                else:
                    grads[at] = Contraction.apply(first, second, None, sibling, call, True)
        if ctx.needs_input_grad[2] and (unusual or needs_grad(grad)):
            grads[2] = grad.sum((0, *range(2, grad.dim())), dtype=getattr(torch, problem.sum_dtype))
        elif ctx.needs_input_grad[2]:
            (grads[2],) = launch(_bias_gradient(problem), grad, event=call.event, backward=True)
        return tuple(grads)
