"""The sum of each channel as a node."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tvm_ops.graph.network import PLANAR, Operator, Shape
from tvm_ops.graph.program import Buffer
from tvm_ops.problem.channelwise import ChannelSum

if TYPE_CHECKING:
    from tvm_ops.graph.fusion import Task
    from tvm_ops.graph.lowering import Lowering


@dataclass(frozen=True)
class Total(Operator):
    """Over the batch and the volume."""

    def shape(self, x: Shape) -> Shape:
        return (1, x[1], 1, 1, 1)

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        source = into.volume(task.head.inputs[0])
        x: Any = source.operand
        (result,) = into.step(ChannelSum(x.shape[0], x.shape[1], x.shape[2:], layout=x.layout), source)
        result.operand = replace(result.operand, shape=task.head.shape, layout=PLANAR)
        return result
