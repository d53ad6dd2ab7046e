"""Instance, group and batch normalisation as nodes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tvm_ops.graph.network import Node, Operator, Shape, check_per_channel
from tvm_ops.graph.program import Buffer
from tvm_ops.problem.normalize import Normalize

if TYPE_CHECKING:
    from tvm_ops.graph.fusion import Task
    from tvm_ops.graph.lowering import Lowering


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

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        node, bend = task.head, task.activation
        x, (batch, channels, *size), dtype = into.volume(node.inputs[0]), node.shape, node.dtype
        learnt = bend.inputs[1:] if bend else ()
        problem = Normalize(
            batch, channels, tuple(size), self.groups, self.statistics, self.eps,  # type: ignore[arg-type]
            slope=bend.operator.activation.slope if bend and not learnt else None, learnt_slopes=bool(learnt),
            residual=None if task.added is None else "before" if task.added_first else "after",
            layout=x.operand.layout, dtype=dtype, out_dtype=dtype,
        )  # fmt: skip
        reads = [
            into.vector(node.inputs[1], channels, dtype, 1.0),
            into.vector(node.inputs[2], channels, dtype),
            *[into.vector(each, self.groups, dtype) for each in node.inputs[3:]],
            *[into.vector(each, channels, dtype) for each in learnt],
            *([] if task.added is None else [into.volume(task.added, x.operand.layout)]),
        ]
        return into.step(problem, x, *reads, in_place=True)[0]
