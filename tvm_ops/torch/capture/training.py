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

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.movement import Concatenation
from tvm_ops.graph.network import CHANNELS_LAST
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import Activate
from tvm_ops.torch import internals
from tvm_ops.torch.autograd.functions import Applying, Convolving, bend
from tvm_ops.torch.autograd.rules import RULES
from tvm_ops.torch.availability import UnavailableError, give_up
from tvm_ops.torch.capture.events import Ran
from tvm_ops.torch.capture.exact_convolutions import is_flat, keeps_flat
from tvm_ops.torch.capture.lazy_layout import Mark
from tvm_ops.torch.capture.pending import Backlog
from tvm_ops.torch.capture.reading import Call, DeclinedError
from tvm_ops.torch.capture.support_check import Admitted
from tvm_ops.torch.launch import solvers_for
from tvm_ops.torch.tensors import PLAIN, layout_of, needs_grad, strides_in


class Unread:
    """A normalisation's result, until the next call. If that activates it in place, the two share a node."""

    def __init__(self, result: Tensor, call: Call, backlog: Backlog, ran: Ran) -> None:
        self._result, self._disguises, self._ran = weakref.ref(result), backlog.disguises, ran
        self._marks = [backlog.disguises.mark(each) for each in (result, call.operands[0])]
        self._factors = [each.detach() for each in call.operands[1:] if each is not None]

    def takes(self, name: str, call: Call) -> bool:
        slope = call.operator.activation.slope if isinstance(call.operator, Activate) else None
        if not call.in_place or call.operands[0] is not self._result() or slope is None or slope < 0:
            return False
        if not torch.is_grad_enabled() or any(mark.revealed for mark in self._marks):
            return False
        start, copies = time.perf_counter(), [each.clone() for each in self._factors]
        is_intact = functools.partial(_is_intact, self._marks, self._factors, copies)
        try:
            bend(self._disguises.real(call.operands[0]), slope, is_intact)
        except UnavailableError:
            return False
        self._ran.operation += f" + {name}"
        self._ran.seconds += time.perf_counter() - start
        return True


def _is_intact(marks: list[Mark], factors: list[Tensor], copies: list[Tensor]) -> bool:
    return not any(mark.revealed for mark in marks) and all(map(torch.equal, factors, copies))


def run_at_once(admitted: Admitted, backlog: Backlog) -> tuple[Tensor, Unread | None]:
    """Raises DeclinedError."""
    name, call, shape, dtype, layout = admitted
    _check_differentiable(call)
    backlog.compute()
    operands, ran = list(call.operands), Ran(name, shape, list(map(id, call.operands)))
    if name == "instance_norm":  # PyTorch's saves a copy of its weight
        operands[1:] = [None if each is None else each.clone() for each in operands[1:]]
    # Whatever made one of several volumes expects its gradient in the layout that it gave it.
    aliased = [
        each is not None and (type(each) not in PLAIN or each in backlog or call.volumes > 1)
        for each in operands
    ]
    real, *moments = backlog.disguises.call(functools.partial(_run, admitted, ran), operands, aliased)
    if call.running:
        _update_running(moments, math.prod(shape) // shape[1], *call.running)
    backlog.trail.append(ran)
    result = backlog.present(real, strides_in(layout, shape))
    bendable = isinstance(call.operator, VolumeNorm) and result.requires_grad and dtype != torch.bfloat16
    return result, Unread(result, call, backlog, ran) if bendable else None


def _check_differentiable(call: Call) -> None:
    operator = call.operator
    convolves = isinstance(operator, Convolution)
    if call.in_place or not (convolves or type(operator) in RULES):
        raise DeclinedError("we have no gradient for it")
    if needs_grad(*call.operands) and internals.is_saving_hooked():
        # A checkpoint runs again without us, and must then save the same tensors.
        alike = convolves and (operator.transposed or operator.before == operator.after)
        if not alike or torch.is_autocast_enabled("cpu"):
            raise DeclinedError("hooks, such as a checkpoint's, watch what it saves")


def _run(admitted: Admitted, ran: Ran, inputs: list[Any]) -> tuple[Tensor, ...]:
    call, operator = admitted.call, admitted.call.operator
    job: Convolving | Applying
    if isinstance(operator, Convolution):
        if keeps_flat(operator, inputs[1]) and is_flat(inputs[0]):
            operator = replace(operator, algorithm="direct")
        job, visible = (
            Convolving(operator, tuple(inputs), admitted.dtype, CHANNELS_LAST),
            admitted.shape[1] == 1,
        )
    else:
        is_last = CHANNELS_LAST in map(layout_of, inputs[: call.volumes])
        if isinstance(operator, Concatenation) and not is_last:
            raise DeclinedError("its tensors are not channels last")
        job = Applying(
            operator, tuple(inputs), admitted.dtype, CHANNELS_LAST if call.channels_come_last else None
        )
        visible = call.channels_come_last or not is_last
    try:
        solvers_for(*job.kernels)
    except UnavailableError as error:
        raise DeclinedError(give_up(error, (problem for problem, _ in job.kernels))) from None
    start = time.perf_counter()
    results = job.run(ran, visible or admitted.layout == CHANNELS_LAST)
    ran.seconds = time.perf_counter() - start
    return results


def _update_running(
    moments: Sequence[Tensor], count: int, mean: Tensor, variance: Tensor, momentum: float
) -> None:
    """Like PyTorch's own kernel, this leaves the version counters alone."""
    mean.data.lerp_(moments[0].to(mean.dtype), momentum)
    variance.data.lerp_((moments[1] * (count / (count - 1))).to(variance.dtype), momentum)
