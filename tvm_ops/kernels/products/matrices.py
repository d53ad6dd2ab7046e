"""Reads a task's matrix through its strides, and copies blocks of it to where strides are constant."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Axes, Stage, stage
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, with_producers
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.base import Operand
from tvm_ops.problem.products import Placement
from tvm_ops.problem.sizes import Extent, is_open, round_up, surely
from tvm_ops.schedules.loops import TRANSPOSED_ROWS


class Span(NamedTuple):
    """`length` cells of an axis of that `extent`, from the `first` on. A copy names this axis `axis`.

    Past the extent a copy holds zeros, up to a whole number of `step` cells, and after those nothing.
    """

    axis: str
    length: Extent
    first: Callable[[At], Expr]
    extent: Extent
    step: int = 1

    def place(self, at: At) -> Expr:
        return self.first(at) + at[self.axis]

    def inside(self, at: At) -> Expr:
        return self.place(at) < index(self.extent)

    def needed(self, at: At, lanes: int) -> Expr:
        """The same for each run of that many cells."""
        step = math.lcm(self.step, lanes)
        if surely(self.length, step):
            return True
        return with_producers(self.first(at) + at[self.axis] // step * step < index(self.extent))


@dataclass(frozen=True)
class Copy:
    """The stages that copy a block, each with its lanes. Any second one transposes the first."""

    stages: list[tuple[Stage, int]] = field(default_factory=list)

    def __call__(self, at: At, **moved: Expr) -> Expr:
        return self.stages[-1][0](at, **moved)


class Matrix:
    def __init__(self, operand: Operand, placement: Placement, batch: Sequence[Expr], lanes: int) -> None:
        """The one at that place in the `batch`."""
        start, *strides, self.row_stride, self.column_stride = placement
        steps = (place * index(stride) for place, stride in zip(batch, strides, strict=True))
        self._memory, self._start, self._lanes = flat(operand), sum(steps, index(start)), lanes

    def cell(self, row: Expr, column: Expr) -> Expr:
        return self._memory(
            offset=self._start + row * index(self.row_stride) + column * index(self.column_stride)
        )

    def read(self, row: Expr, column: Expr, inside: Expr) -> Expr:
        """As float32, or zero unless it is `inside`."""
        return te.if_then_else(inside, self.cell(row, column).astype("float32"), tirx.const(0, "float32"))

    def copy(self, outer: Axes, rows: Span, columns: Span, along: Span | None = None) -> Copy:
        """A block, which is contiguous `along` one of the two if that is given, or else as the matrix is."""
        near = [
            span
            for span, stride in ((rows, self.row_stride), (columns, self.column_stride))
            if not is_open(stride) and stride == 1
        ]
        inner = along if along and (along in near or not near) else near[-1] if near else columns
        other, name = rows if inner is columns else columns, self._memory.name
        lanes = self._lanes if is_open(inner.length) else lanes_for(inner.length, self._lanes)

        def copied(at: At) -> Expr:
            value = self.read(rows.place(at), columns.place(at), all_of(other.inside(at), inner.inside(at)))
            return only_if(all_of(other.needed(at, 1), inner.needed(at, lanes)), value)

        axes = outer | {other.axis: other.length, inner.axis: round_up(inner.length, lanes)}
        straight = stage(f"{name}_copy", axes, copied, whole_from=other.axis)
        if along in (None, inner):
            return Copy([(straight, lanes)])
        axes = outer | {inner.axis: round_up(inner.length, TRANSPOSED_ROWS), other.axis: other.length}
        turned = stage(
            f"{name}_transposed", axes, lambda at: only_if(inner.needed(at, TRANSPOSED_ROWS), straight(at)),
            whole_from=inner.axis,
        )  # fmt: skip
        return Copy([(straight, lanes), (turned, self._lanes)])
