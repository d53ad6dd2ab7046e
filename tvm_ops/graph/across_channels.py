"""Nodes that reduce over the channels at each position."""

from dataclasses import dataclass
from typing import Any

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import Fusion, Shape, check_per_channel
from tvm_ops.problem.across_channels import MOST_CHANNELS, LayerNorm, Softmax
from tvm_ops.runtime.program import Buffer


def _within_limit(x: Shape) -> Shape:
    if x[1] > MOST_CHANNELS:
        raise ValueError(f"its kernel takes up to {MOST_CHANNELS} channels, not {x[1]}")
    return x


@dataclass(frozen=True)
class ChannelSoftmax(Operator):
    log: bool = False

    def shape(self, x: Shape) -> Shape:
        return _within_limit(x)

    def problem(self, x: Any) -> Softmax:
        formats = {"layout": x.layout, "dtype": x.dtype, "out_dtype": x.dtype}
        return Softmax(x.shape[0], x.shape[1], x.shape[2:], x.layout, self.log, **formats)

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0])
        return into.step(self.problem(x.operand), x, in_place=True)[0]


@dataclass(frozen=True)
class ChannelNorm(Operator):
    """Layer normalisation of x, with gamma and beta, either of which may be None."""

    eps: float = 1e-5

    def shape(self, x: Shape, gamma: Shape | None, beta: Shape | None) -> Shape:
        check_per_channel(x[1], gamma=gamma, beta=beta)
        return _within_limit(x)

    def problem(self, x: Any) -> LayerNorm:
        formats = {"layout": x.layout, "dtype": x.dtype, "out_dtype": x.dtype}
        return LayerNorm(x.shape[0], x.shape[1], x.shape[2:], self.eps, **formats)

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        node = fusion.head
        x, channels = into.volume(node.inputs[0]), node.shape[1]
        gamma, beta = (into.vector(node.inputs[1 + at], channels, node.dtype, 1.0 - at) for at in (0, 1))
        return into.step(self.problem(x.operand), x, gamma, beta)[0]
