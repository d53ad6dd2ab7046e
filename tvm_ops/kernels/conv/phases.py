"""A strided convolution's source with each phase of the stride as a channel, and no copy."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ops.kernels.conv.geometry import Geometry
from tvm_ops.kernels.stages.axes import At
from tvm_ops.kernels.stages.markers import Expr
from tvm_ops.kernels.stages.views import Box, View
from tvm_ops.problem.base import Axis, Operand


@dataclass(frozen=True)
class _Phases(View):
    geometry: Geometry
    unsplit: View
    axes: Sequence[Axis]
    interleaved = True

    @property
    def whole(self) -> View:
        return self.unsplit

    def _in_whole(self, at: Sequence[Expr], phases: Sequence[Expr]) -> Sequence[Expr]:
        n, channel, *cells = at
        places = zip(self.axes, cells, phases, strict=True)
        return (
            n,
            channel // (self.strided.shape[1] // self.whole.strided.shape[1]),
            *(cell * axis.stride + phase - axis.before for axis, cell, phase in places),
        )

    def cell(self, at: Sequence[Expr]) -> Expr:
        return self.whole.cell(self._in_whole(at, self.geometry.phases_of(at[1])))

    def inside(self, at: Sequence[Expr]) -> Expr:
        return self.whole.inside(self._in_whole(at, self.geometry.phases_of(at[1])))

    def behind(self, box: Box) -> list[tuple[View, Box]]:
        depth, height, _ = strides = [axis.stride for axis in self.axes]

        def start(at: At) -> Sequence[Expr]:
            row = box.start(at.moved(cell_d=at.cell_d // depth, cell_h=at.cell_h // height))
            return self._in_whole(row, (at.cell_d % depth, at.cell_h % height, 0))

        return [(self.whole, Box((*box.extents[:2], *map(operator.mul, box.extents[2:], strides)), start))]


def view_of(source: Operand, geometry: Geometry) -> View:
    """The source as the geometry sees it."""
    if not geometry.interleaved:
        return View.of(source, geometry.source)
    whole = View.of(source, geometry.interleaved.x)
    return _Phases(whole.memory, whole.dtype, geometry.x, geometry, whole, geometry.interleaved.axes[1:])
