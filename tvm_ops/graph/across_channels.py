"""Nodes that reduce over the channels at each position."""

from dataclasses import dataclass
from typing import Any

from tvm_ops.graph.lowering import Lowering, Operator, Unary, channelwise_fields
from tvm_ops.graph.network import Fusion, Shape, check_per_channel
from tvm_ops.problem.across_channels import MOST_CHANNELS, ArgMax, LayerNorm, Softmax
from tvm_ops.runtime.program import Buffer


def _within_limit(x: Shape) -> Shape:
    if x[1] > MOST_CHANNELS:
        raise ValueError(f"its kernel takes up to {MOST_CHANNELS} channels, not {x[1]}")
    return x


@dataclass(frozen=True)
class ChannelSoftmax(Unary):
    log: bool = False
    in_place = True

    def shape(self, x: Shape) -> Shape:
        return _within_limit(x)

    def problem(self, x: Any) -> Softmax:
        return Softmax(out_layout=x.layout, log=self.log, **channelwise_fields(x))


@dataclass(frozen=True)
class ChannelNorm(Operator):
    """Layer normalisation of x, with gamma and beta, either of which may be None."""

    eps: float = 1e-5

    def shape(self, x: Shape, gamma: Shape | None, beta: Shape | None) -> Shape:
        check_per_channel(x[1], gamma=gamma, beta=beta)
        return _within_limit(x)

    def problem(self, x: Any) -> LayerNorm:
        return LayerNorm(eps=self.eps, **channelwise_fields(x))

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        node = fusion.head
        x, channels = into.volume(node.inputs[0]), node.shape[1]
        gamma, beta = (into.vector(node.inputs[1 + at], channels, node.dtype, 1.0 - at) for at in (0, 1))
        return into.step(self.problem(x.operand), x, gamma, beta)[0]


@dataclass(frozen=True)
class ChannelArgMax(Unary):
    """As int64. Of ties it takes the first, or the `last`."""

    last: bool = False

    def shape(self, x: Shape) -> Shape:
        return (x[0], 1, *x[2:])

    def problem(self, x: Any) -> ArgMax:
        return ArgMax(last=self.last, **channelwise_fields(x))
