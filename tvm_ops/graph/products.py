"""Nodes that multiply batches of computed matrices."""

import math
from dataclasses import dataclass

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import PLANAR, Fusion, Shape
from tvm_ops.problem.products import Attention, BatchedProduct
from tvm_ops.problem.sizes import surely
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class MatrixProduct(Operator):
    """A problem that addresses the memory of its inputs, which are in the order of the problem's.

    Each is a volume in one of `layouts`, or with "" an array as it is stored. The problem's result is the
    memory of a volume of shape `result` in `layout`.
    """

    problem: BatchedProduct | Attention
    layouts: tuple[str, ...]
    result: Shape
    layout: str = PLANAR
    takes_any_type = True  # for a mask

    def shape(self, *inputs: Shape) -> Shape:
        operands = (*self.problem.inputs, *self.problem.outputs)
        for operand, shape in zip(operands, (*inputs, self.result), strict=True):
            if surely(math.prod(shape) + 1, operand.elements):
                raise ValueError(f"the product's {operand.name} does not fit in an array of shape {shape}")
        return self.result

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        reads = [
            into.volume(value, layout, operand.dtype) if layout else into.stored(value)
            for value, layout, operand in zip(
                fusion.head.inputs, self.layouts, self.problem.inputs, strict=True
            )
        ]
        written = into.step(self.problem, *reads)[0]
        return into.as_result(written, fusion, into.layout(fusion.result, self.layout))
