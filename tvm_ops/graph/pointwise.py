"""Nodes that treat each cell by itself."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tvm_ops.graph.network import CHANNELS_LAST, Operator, Shape
from tvm_ops.graph.program import Buffer, Piece
from tvm_ops.problem.fusion import Activation, Part
from tvm_ops.problem.normalize import Normalize

if TYPE_CHECKING:
    from tvm_ops.graph.fusion import Task
    from tvm_ops.graph.lowering import Lowering


@dataclass(frozen=True)
class Activate(Operator):
    activation: Activation

    def shape(self, x: Shape) -> Shape:
        return x

    def pieces(self, into: "Lowering", task: "Task") -> list[Piece]:
        part = Part(task.head.shape[1], activation=self.activation)
        return [Piece(part, (into.volume(task.head.inputs[0], CHANNELS_LAST),))]

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        if self.activation.slope is None:
            raise ValueError(f"there is no kernel for {self.activation.kind}")
        return _unnormalized(into, into.volume(task.head.inputs[0]), slope=self.activation.slope)


@dataclass(frozen=True)
class Prelu(Operator):
    """Of x and its slopes: one for each channel, or one for all."""

    def shape(self, x: Shape, slopes: Shape) -> Shape:
        if slopes not in ((1,), (x[1],)):
            raise ValueError(f"{x[1]} channels cannot take slopes of shape {slopes}")
        return x

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        x, slopes = task.head.inputs
        vector = into.vector(slopes, task.head.shape[1], task.head.dtype)
        return _unnormalized(into, into.volume(x), vector, learnt_slopes=True)


@dataclass(frozen=True)
class Sum(Operator):
    """Of two volumes of one shape."""

    def shape(self, first: Shape, second: Shape) -> Shape:
        if first != second:
            raise ValueError(f"cannot add volumes of shapes {first} and {second}")
        return first

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        first = into.volume(task.head.inputs[0])
        second = into.volume(task.head.inputs[1], first.operand.layout)
        slope = task.activation.operator.activation.slope if task.activation else None
        return _unnormalized(into, first, second, residual="before", slope=slope)


def _unnormalized(into: "Lowering", x: Buffer, *rest: Buffer, **ending: Any) -> Buffer:
    """A normalisation's ending alone, after a mean of 0 and a variance of 1."""
    shape: Any = x.operand.shape
    channels, dtype = shape[1], x.operand.dtype
    problem = Normalize(
        shape[0], channels, shape[2:], channels, "given", 0.0,
        layout=x.operand.layout, dtype=dtype, out_dtype=dtype, **ending,
    )  # fmt: skip
    one, zero = (into.vector(None, channels, dtype, value) for value in (1.0, 0.0))
    return into.step(problem, x, one, zero, zero, one, *rest, in_place=True)[0]
