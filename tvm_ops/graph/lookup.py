"""Nodes that read or write a table at the places that another value names."""

from dataclasses import dataclass
from typing import Any

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import Fusion, Shape
from tvm_ops.problem.rows import GatherRows, ScatterRows
from tvm_ops.problem.sizes import Extent
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class Lookup(Operator):
    """GatherRows with those `extents`, on the memory of a table, its indices and the result in `layouts`."""

    result: Shape
    extents: Any
    layouts: tuple[str, str, str]
    takes_any_type = True

    def shape(self, table: Shape, indices: Shape) -> Shape:
        return self.result

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        reads = map(into.volume, fusion.head.inputs, self.layouts)
        (written,) = into.step(GatherRows(*self.extents, dtype=fusion.head.dtype), *reads)  # type: ignore[misc]
        return into.as_result(written, fusion, into.layout(fusion.result, self.layouts[2]))


@dataclass(frozen=True)
class Scattering(Operator):
    """ScatterRows with those `extents`, on the memory of its inputs and then of the result in `layouts`."""

    result: Shape
    extents: tuple[Extent, Extent, Extent]
    layouts: tuple[str, ...]
    reduction: str
    takes_any_type = True

    def shape(self, *inputs: Shape) -> Shape:
        return self.result

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        indices, updates, *x = map(into.volume, fusion.head.inputs, self.layouts)
        problem = ScatterRows(*self.extents, self.reduction, not x, fusion.head.dtype, indices.operand.dtype)
        (written,) = into.step(problem, indices, updates, *x)
        return into.as_result(written, fusion, into.layout(fusion.result, self.layouts[-1]))
