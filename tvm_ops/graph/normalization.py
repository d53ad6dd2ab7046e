"""Normalisations as nodes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tvm_ops.graph.network import Node, Operator, Shape, check_per_channel
from tvm_ops.graph.program import Buffer
from tvm_ops.problem.base import Operand
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.normalize import Normalize

if TYPE_CHECKING:
    from tvm_ops.graph.fusion import Task
    from tvm_ops.graph.lowering import Lowering


def _formats(x: Operand) -> dict[str, Any]:
    return {"layout": x.layout, "dtype": x.dtype, "out_dtype": x.dtype}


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

    def folded(self, into: "Lowering", node: Node, bias: int | None) -> list[Buffer]:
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
        fields = {"statistics": self.statistics, "eps": self.eps, **_formats(x), **ending}
        return Normalize(x.shape[0], x.shape[1], x.shape[2:], self.groups, **fields)

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        node, bend = task.head, task.activation
        x, channels, dtype = into.volume(node.inputs[0]), node.shape[1], node.dtype
        learnt = bend.inputs[1:] if bend else ()
        problem = self.problem(
            x.operand,
            slope=bend.operator.activation.slope if bend and not learnt else None,
            learnt_slopes=bool(learnt),
            residual=None if task.added is None else "before" if task.added_first else "after",
        )
        reads = [
            into.vector(node.inputs[1], channels, dtype, 1.0),
            into.vector(node.inputs[2], channels, dtype),
            *[into.vector(each, self.groups, dtype) for each in node.inputs[3:]],
            *[into.vector(each, channels, dtype) for each in learnt],
            *([] if task.added is None else [into.volume(task.added, x.operand.layout)]),
        ]
        return into.step(problem, x, *reads, in_place=True)[0]


@dataclass(frozen=True)
class ResponseNorm(Operator):
    """Local response normalisation as PyTorch has it: an even window has its odd channel before."""

    window: int
    alpha: float
    beta: float
    bias: float

    def shape(self, x: Shape) -> Shape:
        return x

    def problem(self, x: Any) -> Lrn:
        before, after, alpha = self.window // 2, (self.window - 1) // 2, self.alpha / self.window
        return Lrn(
            x.shape[0], x.shape[1], x.shape[2:], before, after, alpha, self.beta, self.bias, **_formats(x)
        )

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        x = into.volume(task.head.inputs[0])
        return into.step(self.problem(x.operand), x)[0]
