"""Nodes that read or write integers."""

from dataclasses import dataclass
from typing import Any

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import Fusion, Shape
from tvm_ops.problem import across_channels
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import Formula
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class Conversion(Operator):
    """A formula of one volume of any type. The result has its node's, and an integer wraps round."""

    formula: Formula

    def shape(self, x: Shape) -> Shape:
        return x

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        source = into.stored(fusion.head.inputs[0])
        x: Any = source.operand
        formats = {"layout": x.layout, "dtypes": (x.dtype,), "out_dtype": fusion.head.dtype}
        wraps = "int" in fusion.head.dtype
        problem = Elementwise(x.shape[0], x.shape[1], x.shape[2:], self.formula, wraps=wraps, **formats)
        return into.step(problem, source)[0]


@dataclass(frozen=True)
class ArgMax(Operator):
    """Over the channels, as int64. Of ties it takes the first, or the `last`."""

    last: bool = False

    def shape(self, x: Shape) -> Shape:
        return (x[0], 1, *x[2:])

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0])
        shape: Any = x.operand.shape
        problem = across_channels.ArgMax(shape[0], shape[1], shape[2:], self.last, layout=x.operand.layout)
        return into.step(problem, x)[0]
