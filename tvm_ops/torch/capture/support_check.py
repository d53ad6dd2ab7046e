"""Whether we take a call that we can convert: only if we can match PyTorch, and gain by it."""

import math
from dataclasses import replace

from tvm_ops.graph.across_channels import ChannelNorm
from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.network import CHANNELS_LAST
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.runtime import limits
from tvm_ops.torch.algorithms import requested_algorithm
from tvm_ops.torch.capture.calls import DeclinedError, OperatorCall, SupportedCall
from tvm_ops.torch.capture.pending import PendingState
from tvm_ops.torch.capture.result_types import result_dtype, result_layout
from tvm_ops.torch.runtime.tensors import is_readable, shape_in_3d

_LEAST_FLAT_FLOPS = 20e6  # of a 1D or 2D convolution; PyTorch is done with less before we have begun
_CHECKED_FROM_BYTES = 1 << 30
# These are quicker than PyTorch's on any volume. The rest pay only beside one of them.
_WORTH_STARTING = (VolumeNorm, ChannelNorm, ResponseNorm, WindowPooling, AdaptivePooling)


def check_support(name: str, call: OperatorCall, pending: PendingState) -> SupportedCall:
    """Raises DeclinedError."""
    given = [each for each in (*call.operands, *call.running[:2]) if each is not None]
    if not all([is_readable(each) and each.numel() for each in given]):
        raise DeclinedError("its tensors are not dense and on the CPU, or one is empty")
    if computed := [each for each in given[call.volumes :] if each in pending]:
        pending.materialize(computed)  # a weight's strides decide those of the result
    volumes, shape = call.operands[: call.volumes], _result_shape(call)
    if not any(each in pending for each in volumes):
        _check_worth(call, shape)
    dtype = result_dtype(call)
    if call.in_place and (dtype, shape) != (volumes[0].dtype, volumes[0].shape):
        raise DeclinedError("its result has another type or shape than the tensor that it overwrites")
    _check_fits(math.prod(shape) * dtype.itemsize)
    layout = CHANNELS_LAST if call.channels_come_last else result_layout(name, call, shape)
    if isinstance(call.operator, Convolution) and (family := requested_algorithm.get()) != "auto":
        call.operator = replace(call.operator, algorithm=family)
    return SupportedCall(name, call, shape, dtype, layout)


def _result_shape(call: OperatorCall) -> tuple[int, ...]:
    volumes = call.volumes + isinstance(call.operator, Convolution)
    shapes = [
        None if each is None else shape_in_3d(each.shape) if at < volumes else tuple(each.shape)
        for at, each in enumerate(call.operands)
    ]
    try:
        shape = call.operator.shape(*shapes)
    except ValueError as error:
        raise DeclinedError(str(error)) from None
    return shape[:2] + shape[7 - call.operands[0].dim() :]


def _check_fits(nbytes: int) -> None:
    """PyTorch then raises at this call, where the model may be ready for it."""
    if nbytes >= _CHECKED_FROM_BYTES:
        try:
            limits.check_fits(nbytes, "its result")
        except MemoryError as error:
            raise DeclinedError(str(error)) from None


def _check_worth(call: OperatorCall, shape: tuple[int, ...]) -> None:
    if isinstance(call.operator, Convolution):
        cells = call.operands[0].shape if call.operator.transposed else shape
        flops = 2 * call.operands[1].numel() * cells[0] * math.prod(cells[2:])
        if len(shape) < 5 and flops < _LEAST_FLAT_FLOPS:
            raise DeclinedError("it is too little work to gain")
    elif len(shape) < 5 or not isinstance(call.operator, _WORTH_STARTING):
        raise DeclinedError("no kernel of ours comes just before it")
