"""Nodes that count, or combine the cells of an axis in order."""

import math
from dataclasses import dataclass

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import PLANAR, Fusion, Shape, memory_order
from tvm_ops.problem.sequences import Accumulate, Arange
from tvm_ops.problem.sizes import Extent
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class Progression(Operator):
    """Of no input: `count` values of int64 along W."""

    count: Extent
    start: Extent
    step: Extent

    def shape(self) -> Shape:
        return (1, 1, 1, 1, self.count)

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        return into.as_result(into.step(Arange(self.count, self.start, self.step))[0], fusion, PLANAR)


@dataclass(frozen=True)
class Accumulation(Operator):
    """Along one axis of NCDHW, in any type. The other fields are those of Accumulate."""

    operator: str
    axis: int
    cumulative: bool = False
    reverse: bool = False
    takes_any_type = True

    def shape(self, x: Shape) -> Shape:
        return x if self.cumulative else (*x[: self.axis], 1, *x[self.axis + 1 :])

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        found = into.volume(fusion.head.inputs[0])
        x = found.operand
        shape, at = x.memory_shape, memory_order(x.layout).index(self.axis)
        extents = math.prod(shape[:at]), shape[at], math.prod(shape[at + 1 :])
        problem = Accumulate(*extents, self.operator, self.cumulative, self.reverse, x.dtype)
        return into.as_result(into.step(problem, found)[0], fusion, into.layout(fusion.result, x.layout))
