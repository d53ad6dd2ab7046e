"""Normalisations as nodes."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tvm_ops.graph.lowering import Lowering, Operator, Source, Unary, channelwise_fields
from tvm_ops.graph.network import CHANNELS_LAST, Fusion, Node, Shape, check_per_channel
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.fusion import Normalization, Part
from tvm_ops.problem.normalize import Normalize
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class VolumeNorm(Operator):
    """Of x, gamma and beta, either of which may be None, and then a mean and a variance if they are "given".

    Otherwise those are taken over each of `groups` runs of channels, in one "item" or the whole "batch".
    """

    groups: int
    statistics: Literal["item", "batch", "given"] = "item"
    eps: float = 1e-5

    def shape(self, x: Shape, gamma: Shape | None, beta: Shape | None, *given: Shape) -> Shape:
        if self.groups < 1 or x[1] % self.groups:
            raise ValueError(f"{self.groups} groups do not divide {x[1]} channels")
        check_per_channel(x[1], gamma=gamma, beta=beta)
        if self.statistics == "given":
            check_per_channel(self.groups, mean=given[0], variance=given[1])
        return x

    def folded(self, into: Lowering, node: Node, bias: int | None) -> list[Buffer]:
        """The shift and the scale that do its work on the sums of a convolution with that bias."""

        def scale(gamma: Any, variance: Any) -> np.ndarray:
            return (1 if gamma is None else gamma) / np.sqrt(variance + self.eps)

        def shift(gamma: Any, beta: Any, mean: Any, variance: Any, bias: Any) -> np.ndarray:
            centre = -mean if bias is None else bias - mean
            return centre * scale(gamma, variance) + (0 if beta is None else beta)

        channels, (_, gamma, _, _, variance) = node.shape[1], node.inputs
        return [
            into.table(channels, node.dtype, shift, *node.inputs[1:], bias),
            into.table(channels, node.dtype, scale, gamma, variance),
        ]

    def problem(self, x: Any, **ending: Any) -> Normalize:
        fields = {"groups": self.groups, "statistics": self.statistics, "eps": self.eps, **ending}
        return Normalize(**fields, **channelwise_fields(x))

    def _vectors(self, into: Lowering, node: Node) -> list[Buffer]:
        """gamma and beta, then any mean and variance that are given or that a convolution has gathered."""
        (x, gamma, beta, *given), channels = node.inputs, node.shape[1]
        found = [into.vector(gamma, channels, node.dtype, 1.0), into.vector(beta, channels, node.dtype)]
        if self.statistics == "item" and x in into.moments and into.moments[x][0] == self.groups:
            return [*found, *into.moments[x][1:]]
        return found + [into.vector(each, self.groups, node.dtype) for each in given]

    def sources(self, into: Lowering, fusion: Fusion) -> list[Source]:
        node, normalization = fusion.head, Normalization(self.groups, self.eps, self.statistics == "item")
        part = Part(node.shape[1], normalization, fusion.fixed_activation)
        return [Source(part, (into.volume(node.inputs[0], CHANNELS_LAST), *self._vectors(into, node)))]

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        node, fixed = fusion.head, fusion.fixed_activation
        added = fusion.added
        shortcut = into.sources(added) if added is not None and into.is_in_prologue(added) else []
        x, reads = into.volume(node.inputs[0], CHANNELS_LAST if shortcut else None), self._vectors(into, node)
        if fusion.pooled:
            (x,) = into.step(fusion.pooled.operator.problem(x.operand), x)
        learnt = fusion.activation.inputs[1:] if fusion.activation else ()
        problem = self.problem(
            x.operand,
            statistics="given_by_item" if self.statistics == "item" and reads[2:] else self.statistics,
            slope=fixed.slope if fixed else None,
            learnt_slopes=bool(learnt),
            residual=fusion.residual,
            normalizes_residual=bool(shortcut),
        )
        reads += [into.vector(each, node.shape[1], node.dtype) for each in learnt]
        if fusion.added is not None:
            reads += shortcut[0].buffers if shortcut else [into.volume(fusion.added, x.operand.layout)]
        return into.step(problem, x, *reads, in_place=True, loads=shortcut)[0]


@dataclass(frozen=True)
class ResponseNorm(Unary):
    """Local response normalisation as PyTorch has it: an even window has its odd channel before."""

    window: int
    alpha: float
    beta: float
    bias: float

    def problem(self, x: Any) -> Lrn:
        before, after, alpha = self.window // 2, (self.window - 1) // 2, self.alpha / self.window
        fields = channelwise_fields(x)
        return Lrn(before=before, after=after, alpha=alpha, beta=self.beta, bias=self.bias, **fields)
