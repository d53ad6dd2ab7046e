"""Nodes that read or write integers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tvm_ops.graph.network import Operator, Shape
from tvm_ops.graph.program import Buffer
from tvm_ops.problem import across_channels
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import Formula

if TYPE_CHECKING:
    from tvm_ops.graph.fusion import Task
    from tvm_ops.graph.lowering import Lowering


@dataclass(frozen=True)
class Conversion(Operator):
    """A formula of one volume of any type. The result has its node's, and an integer wraps round."""

    formula: Formula

    def shape(self, x: Shape) -> Shape:
        return x

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        source = into.stored(task.head.inputs[0])
        x: Any = source.operand
        formats = {"layout": x.layout, "dtypes": (x.dtype,), "out_dtype": task.head.dtype}
        wraps = "int" in task.head.dtype
        problem = Elementwise(x.shape[0], x.shape[1], x.shape[2:], self.formula, wraps=wraps, **formats)
        return into.step(problem, source)[0]


@dataclass(frozen=True)
class ArgMax(Operator):
    """Over the channels, as int64. Of ties it takes the first, or the `last`."""

    last: bool = False

    def shape(self, x: Shape) -> Shape:
        return (x[0], 1, *x[2:])

    def lower(self, into: "Lowering", task: "Task") -> Buffer:
        x = into.volume(task.head.inputs[0])
        shape: Any = x.operand.shape
        problem = across_channels.ArgMax(shape[0], shape[1], shape[2:], self.last, layout=x.operand.layout)
        return into.step(problem, x)[0]
