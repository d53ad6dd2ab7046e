"""The calls of a session that cannot wait, since autograd records them or they update statistics."""

import functools
import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation
from tvm_ops.graph.network import CHANNELS_LAST
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import Activate
from tvm_ops.torch import internals
from tvm_ops.torch.autograd.convolution import ConvolutionCall
from tvm_ops.torch.autograd.rules import WITH_RULES, Rule, rule_for, with_slope
from tvm_ops.torch.capture.calls import DeclinedError, OperatorCall, SupportedCall
from tvm_ops.torch.capture.lazy_layout import LayoutState
from tvm_ops.torch.capture.pending import PendingState
from tvm_ops.torch.options import is_flat, must_stay_flat
from tvm_ops.torch.runtime.availability import UnavailableError, fall_back
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.launch import programs_for
from tvm_ops.torch.runtime.tensors import PLAIN, layout_of, needs_grad, strides_in


class FusableNorm:
    """A normalisation's result, until the next call. If that activates it in place, the two share a node.

    The normalisation's backward kernel then takes on the activation's gradient, which saves a pass over
    memory. It finds the result's signs from its own inputs, so only if none of those can have been edited.
    """

    def __init__(self, result: Tensor, call: OperatorCall, pending: PendingState, event: Event) -> None:
        self._result, self._layouts, self._event = weakref.ref(result), pending.layouts, event
        self._states = [pending.layouts.state(each) for each in (result, call.operands[0])]
        self._factors = [each.detach() for each in call.operands[1:] if each is not None]

    def fuse(self, name: str, call: OperatorCall) -> bool:
        slope = call.operator.activation.slope if isinstance(call.operator, Activate) else None
        if not call.in_place or call.operands[0] is not self._result() or slope is None or slope < 0:
            return False
        if not torch.is_grad_enabled() or any(state.materialized for state in self._states):
            return False
        start, copies = time.perf_counter(), [each.clone() for each in self._factors]
        is_intact = functools.partial(_is_intact, self._states, self._factors, copies)
        y: Any = self._layouts.real(call.operands[0])
        rule = with_slope(y.grad_fn.rule, slope)
        try:
            programs_for((rule.backward, "auto"))
        except UnavailableError:
            return False
        _FusedActivation.apply(y, y.grad_fn, rule, is_intact)
        self._event.operation += f" + {name}"
        self._event.seconds += time.perf_counter() - start
        return True


def _is_intact(states: list[LayoutState], factors: list[Tensor], copies: list[Tensor]) -> bool:
    return not any(state.materialized for state in states) and all(map(torch.equal, factors, copies))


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


def run_eagerly(supported: SupportedCall, pending: PendingState) -> tuple[Tensor, FusableNorm | None]:
    """Raises DeclinedError."""
    name, call, shape, dtype, layout = supported
    _check_differentiable(call)
    pending.compute()
    operands, event = list(call.operands), Event(name, shape, list(map(id, call.operands)))
    if name == "instance_norm":  # PyTorch's saves a copy of its weight
        operands[1:] = [None if each is None else each.clone() for each in operands[1:]]
    # Whatever made one of several volumes expects its gradient in the layout that it gave it.
    aliased = [
        each is not None and (type(each) not in PLAIN or each in pending or call.volumes > 1)
        for each in operands
    ]
    real, *moments = pending.layouts.call(functools.partial(_run, supported, event), operands, aliased)
    if call.running:
        _update_running(moments, math.prod(shape) // shape[1], *call.running)
    pending.events.append(event)
    result = pending.lazy_result(real, strides_in(layout, shape))
    fusable = isinstance(call.operator, VolumeNorm) and result.requires_grad and dtype != torch.bfloat16
    return result, FusableNorm(result, call, pending, event) if fusable else None


def run_on_last_axis(supported: SupportedCall, pending: PendingState) -> Tensor:
    """A layer normalisation, on a view of its input that has the channels second."""
    call, x = supported.call, supported.call.operands[0]
    pending.materialize([x])
    call.operands = (x.movedim(-1, 1), *call.operands[1:])
    result = run_eagerly(supported, pending)[0]
    pending.materialize([result])
    return result.movedim(1, -1)


def _check_differentiable(call: OperatorCall) -> None:
    operator = call.operator
    convolves = isinstance(operator, Convolution)
    if call.in_place or not (convolves or isinstance(operator, WITH_RULES)):
        raise DeclinedError("we have no gradient for it")
    if isinstance(operator, ResponseNorm) and needs_grad(*call.operands):
        raise DeclinedError("its gradient saves more than ours, which an edit through .data would show")
    if needs_grad(*call.operands) and internals.has_saved_tensors_hooks():
        # A checkpoint runs again without us, and must then save the same tensors.
        alike = convolves and (operator.transposed or operator.before == operator.after)
        if not alike or torch.is_autocast_enabled("cpu"):
            raise DeclinedError("hooks, such as a checkpoint's, watch what it saves")


def _run(supported: SupportedCall, event: Event, inputs: list[Any]) -> tuple[Tensor, ...]:
    call, operator = supported.call, supported.call.operator
    job: ConvolutionCall | Rule
    if isinstance(operator, Convolution):
        if must_stay_flat(operator, inputs[1]) and is_flat(inputs[0]):
            operator = replace(operator, algorithm="direct")
        job = ConvolutionCall(operator, inputs, supported.dtype, CHANNELS_LAST)
        resizable = supported.shape[1] == 1
    else:
        is_last = CHANNELS_LAST in map(layout_of, inputs[: call.volumes])
        if isinstance(operator, Concatenation) and not is_last:
            raise DeclinedError("its tensors are not channels last")
        job = rule_for(operator, inputs, supported.dtype, CHANNELS_LAST if call.channels_come_last else None)
        resizable = call.channels_come_last or not is_last
    try:
        programs_for(*job.kernels(inputs))
    except UnavailableError as error:
        raise DeclinedError(fall_back(error, (problem for problem, _ in job.kernels(inputs)))) from None
    start = time.perf_counter()
    results = job.run(inputs, event, resizable or supported.layout == CHANNELS_LAST)
    event.seconds = time.perf_counter() - start
    return results


def _update_running(
    moments: Sequence[Tensor], count: int, mean: Tensor, variance: Tensor, momentum: float
) -> None:
    """Like PyTorch's own kernel, this leaves the version counters alone."""
    mean.data.lerp_(moments[0].to(mean.dtype), momentum)
    variance.data.lerp_((moments[1] * (count / (count - 1))).to(variance.dtype), momentum)
