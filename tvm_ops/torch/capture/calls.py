"""A call of PyTorch's as one of our operators."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tvm_ops.graph.convolution import Convolution


class DeclinedError(Exception):
    """PyTorch must run the call. The message is the reason."""


def require(condition: Any, reason: str = "its arguments are unusual, or PyTorch refuses them") -> None:
    if not condition:
        raise DeclinedError(reason)


@dataclass(slots=True)
class OperatorCall:
    operator: Any  # None for a call that returns its first operand as it is
    operands: tuple[Any, ...]
    volumes: int = 1  # how many of the operands, which come first
    in_place: bool = False
    running: tuple[Any, ...] = ()  # a mean and a variance to update, and the momentum
    channels_come_last: bool = False  # in the shapes of its volume and of its result


@dataclass(frozen=True)
class Linear(Convolution):
    """A pointwise convolution that the model wrote as a linear layer."""


class SupportedCall(NamedTuple):
    """A call, and the result that PyTorch would give it."""

    name: str
    call: OperatorCall
    shape: tuple[int, ...]  # with the channels second, wherever the call has them
    dtype: torch.dtype
    layout: str
