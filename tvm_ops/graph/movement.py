"""Nodes that move cells."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tvm_ops.graph.network import CHANNELS_LAST, Operator, Shape
from tvm_ops.graph.program import Buffer, Piece
from tvm_ops.problem.concat import Concat

if TYPE_CHECKING:
    from tvm_ops.graph.fusion import Task
    from tvm_ops.graph.lowering import Lowering


@dataclass(frozen=True)
class Concatenation(Operator):
    """Of volumes, along their channels."""

    def shape(self, *parts: Shape) -> Shape:
        batch, _, *size = parts[0]
        if any(part[0] != batch or list(part[2:]) != size for part in parts):
            raise ValueError(f"volumes of shapes {parts} differ in more than their channels")
        return (batch, sum(part[1] for part in parts), *size)

    def pieces(self, into: "Lowering", task: "Task") -> list[Piece]:
        return [piece for part in task.head.inputs for piece in into.pieces(part)]

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        node: Any = task.head
        parts = [into.volume(part, CHANNELS_LAST) for part in node.inputs]
        channels = tuple(part.operand.shape[1] for part in parts)
        return into.step(Concat(node.shape[0], channels, node.shape[2:], node.dtype), *parts)[0]
