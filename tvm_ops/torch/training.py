"""The calls of a session that cannot wait, since autograd records them or they update statistics."""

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
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR
from tvm_ops.graph.normalization import VolumeNorm
from tvm_ops.graph.pointwise import Activate
from tvm_ops.torch import internals
from tvm_ops.torch.admission import Admitted
from tvm_ops.torch.availability import UnavailableError, give_up
from tvm_ops.torch.backlog import Backlog
from tvm_ops.torch.eager import Applying, Convolving, bend
from tvm_ops.torch.exactness import is_flat, keeps_flat
from tvm_ops.torch.launch import solvers_for
from tvm_ops.torch.reading import Call, DeclinedError
from tvm_ops.torch.rules import RULES
from tvm_ops.torch.tensors import PLAIN, layout_of, needs_grad, strides_in
from tvm_ops.torch.trail import Ran


class Unread:
    """A normalisation's result, until the next call. If that activates it in place, the two share a node."""

    def __init__(self, result: Tensor, ran: Ran) -> None:
        self._result, self._ran = weakref.ref(result), ran

    def takes(self, name: str, call: Call) -> bool:
        slope = call.operator.activation.slope if isinstance(call.operator, Activate) else None
        if not call.in_place or call.operands[0] is not self._result() or slope is None or slope < 0:
            return False
        if not torch.is_grad_enabled() or internals.is_saving_hooked():
            return False
        start = time.perf_counter()
        try:
            bend(call.operands[0], slope)
        except UnavailableError:
            return False
        self._ran.operation += f" + {name}"
        self._ran.seconds += time.perf_counter() - start
        return True


def run_at_once(admitted: Admitted, backlog: Backlog) -> tuple[Tensor, Unread | None]:
    """Raises DeclinedError. Where the backlog may grow, a result that should be contiguous need not be."""
    name, call, shape, dtype, layout = admitted
    job = _job(admitted, backlog)
    try:
        solvers_for(*job.kernels)
    except UnavailableError as error:
        raise DeclinedError(give_up(error, (problem for problem, _ in job.kernels))) from None
    ran, start = Ran(name, shape, list(map(id, call.operands))), time.perf_counter()
    result, *moments = job.run(ran)
    if call.running:
        _update_running(moments, math.prod(shape) // shape[1], *call.running)
    if (layout != PLANAR or not backlog.may_grow()) and result.stride() != strides_in(layout, shape):
        result.data = (
            result.detach().new_empty_strided(shape, strides_in(layout, shape)).copy_(result.detach())
        )
    ran.seconds = time.perf_counter() - start
    backlog.trail.append(ran)
    bendable = isinstance(call.operator, VolumeNorm) and result.requires_grad and dtype != torch.bfloat16
    return result, Unread(result, ran) if bendable else None


def _job(admitted: Admitted, backlog: Backlog) -> Any:
    call, operator = admitted.call, admitted.call.operator
    convolves = isinstance(operator, Convolution)
    if call.in_place or not (convolves or type(operator) in RULES):
        raise DeclinedError("we have no gradient for it")
    if needs_grad(*call.operands) and internals.is_saving_hooked():
        # A checkpoint runs again without us, and must then save the same tensors.
        alike = convolves and (operator.transposed or operator.before == operator.after)
        if not alike or torch.is_autocast_enabled("cpu"):
            raise DeclinedError("hooks, such as a checkpoint's, watch what it saves")
    backlog.compute()
    inputs = tuple(
        backlog.disguises.alias(each)
        if each is not None and (type(each) not in PLAIN or each in backlog)
        else each
        for each in call.operands
    )
    if convolves:
        if keeps_flat(operator, inputs[1]) and is_flat(inputs[0]):
            operator = replace(operator, algorithm="direct")
        return Convolving(
            operator, inputs, admitted.dtype, CHANNELS_LAST if backlog.may_grow() else admitted.layout
        )
    if isinstance(operator, Concatenation) and CHANNELS_LAST not in map(layout_of, inputs):
        raise DeclinedError("its tensors are not channels last")
    return Applying(operator, inputs, admitted.dtype, CHANNELS_LAST if call.channels_come_last else None)


def _update_running(
    moments: Sequence[Tensor], count: int, mean: Tensor, variance: Tensor, momentum: float
) -> None:
    """Like PyTorch's own kernel, this leaves the version counters alone."""
    mean.data.lerp_(moments[0].to(mean.dtype), momentum)
    variance.data.lerp_((moments[1] * (count / (count - 1))).to(variance.dtype), momentum)
