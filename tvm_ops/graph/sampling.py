"""Nodes that read a volume at places that another one names."""

from dataclasses import dataclass
from typing import Any

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import Fusion, Shape
from tvm_ops.problem.grid_sample import GridSample
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class GridSampling(Operator):
    """Of x and a grid, whose channels are the coordinates. The fields are those of GridSample."""

    mode: str
    padding: str
    align_corners: bool

    def shape(self, x: Shape, grid: Shape) -> Shape:
        return (*x[:2], *grid[2:])

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        reads = [into.volume(value) for value in fusion.head.inputs]
        x: Any = reads[0].operand
        grid: Any = reads[1].operand
        problem = GridSample(
            x.shape[0], x.shape[1], x.shape[2:], grid.shape[2:], self.mode, self.padding, self.align_corners,
            rank=grid.shape[1], layout=x.layout, grid_layout=grid.layout,
        )  # fmt: skip
        return into.step(problem, *reads)[0]
