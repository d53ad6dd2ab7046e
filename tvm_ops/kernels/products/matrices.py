"""Reads a task's matrix through its strides, and copies blocks of it to where strides are constant."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Axes, Stage, stage
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, with_producers
from tvm_ops.kernels.stages.views import flat
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.base import Problem
from tvm_ops.problem.products import Placement
from tvm_ops.problem.sizes import Extent, is_open, round_up
from tvm_ops.schedules.loops import TRANSPOSED_ROWS

FLOAT = Word(1, "float32")


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


class Span(NamedTuple):
    """`length` cells of an axis of that `extent`, from the `first` on. A copy names this axis `axis`.

    Past the extent a copy holds zeros, up to a whole number of `step` cells, and after those nothing.
    """

    axis: str
    length: int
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
        if self.length <= step:
            return True
        return with_producers(self.first(at) + at[self.axis] // step * step < index(self.extent))


@dataclass(frozen=True)
class Copy:
    """The stages that copy a block, each with its lanes. Any second one transposes the first."""

    stages: list[tuple[Stage, int]]

    def __call__(self, at: At, **moved: Expr) -> Expr:
        return self.stages[-1][0](at, **moved)


@dataclass(frozen=True)
class Matrix:
    """An operand's matrix at one place in the `batch`."""

    memory: Stage
    placement: Placement
    batch: Sequence[Expr]
    lanes: int

    def moved(self, batch: Sequence[Expr]) -> "Matrix":
        return replace(self, batch=batch)

    def cell(self, row: Expr, column: Expr) -> Expr:
        start, *strides = map(index, self.placement)
        steps = zip((*self.batch, row, column), strides, strict=True)
        return self.memory(offset=sum((place * stride for place, stride in steps), start))

    def read(self, row: Expr, column: Expr, inside: Expr) -> Expr:
        """As float32, or zero unless it is `inside`."""
        return te.if_then_else(inside, self.cell(row, column).astype("float32"), number(0))

    def copy(
        self, outer: Axes, rows: Span, columns: Span, along: Span | None = None, scale: float = 1
    ) -> Copy:
        """A block, which is contiguous `along` one of the two if that is given, or else as the matrix is."""
        strides = zip((columns, rows), reversed(self.placement), strict=False)
        contiguous = [span for span, stride in strides if stride == 1] or [columns, rows]
        inner = along if along and along in contiguous else contiguous[0]
        other, name = rows if inner is columns else columns, self.memory.name
        lanes = lanes_for(inner.length, self.lanes)

        def copied(at: At) -> Expr:
            cell = rows.place(at), columns.place(at)
            value = self.read(*cell, all_of(other.inside(at), inner.inside(at)))
            if is_open(inner.extent):  # most blocks are whole, and need no masks
                is_whole = inner.first(at) + inner.length <= index(inner.extent)
                value = te.if_then_else(is_whole, self.read(*cell, other.inside(at)), value)
            value = value if scale == 1 else value * number(scale)
            return only_if(all_of(other.needed(at, 1), inner.needed(at, lanes)), value)

        def transposed(at: At) -> Expr:
            return only_if(inner.needed(at, TRANSPOSED_ROWS), straight(at))

        axes = outer | {other.axis: other.length, inner.axis: round_up(inner.length, lanes)}
        straight = stage(f"{name}_copy", axes, copied, whole_from=other.axis)
        if along in (None, inner):
            return Copy([(straight, lanes)])
        axes = outer | {inner.axis: round_up(inner.length, TRANSPOSED_ROWS), other.axis: other.length}
        turned = stage(f"{name}_transposed", axes, transposed, whole_from=inner.axis)
        return Copy([(straight, lanes), (turned, self.lanes)])


def matrices_of(problem: Problem, batch: Sequence[Expr], lanes: int) -> dict[str, Matrix]:
    """By their operands' names."""
    operands = (*problem.inputs, *problem.outputs)
    return {each.name: Matrix(flat(each), getattr(problem, each.name), batch, lanes) for each in operands}
