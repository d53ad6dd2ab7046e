"""Nodes that copy cells to other places, on any of the five axes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.movement import Resampling
from tvm_ops.graph.network import Fusion, Shape, memory_order
from tvm_ops.problem.copies import StridedCopy
from tvm_ops.problem.sizes import Extent, is_open
from tvm_ops.runtime.program import Buffer


class Loop(NamedTuple):
    """`count` cells that lie `step` apart on an axis of the source."""

    axis: int
    step: Extent
    count: Extent  # type: ignore[assignment]


def _strides(shape: Shape, order: Any) -> dict[int, Extent]:
    return {axis: math.prod(shape[each] for each in order[place + 1 :]) for place, axis in enumerate(order)}


@dataclass(frozen=True)
class Rearrangement(Operator):
    """Each axis of the result is some nested loops, outermost first, from the source's cell at `starts`.

    The source's axes are the volume's, or those of `view`, a shape for its memory in `layout`.
    """

    loops: tuple[tuple[Loop, ...], ...]
    starts: tuple[Extent, ...] = ()
    view: Shape | None = None
    layout: str | None = None
    takes_any_type = True

    def shape(self, x: Shape) -> Shape:
        return tuple(math.prod(loop.count for loop in nested) for nested in self.loops)

    def as_upsampling(self, x: Shape) -> Resampling | None:
        """If it only repeats each cell of the volume, which a convolution can do as it loads."""
        if self.view is not None or any(start != 0 for start in self.starts):
            return None
        for axis, nested in enumerate(self.loops):
            long = [loop for loop in nested if loop.count != 1]
            while axis > 1 and long and long[-1].step == 0 and not is_open(long[-1].count):
                long.pop()
            if long != [Loop(axis, 1, x[axis])] * (x[axis] != 1):
                return None
        size: Any = self.shape(x)[2:]
        return Resampling(size, "floor", "asymmetric")

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0], self.layout, fusion.head.dtype)
        layout = into.best_layout(fusion)
        if self.view is None:
            strides = _strides(x.operand.shape, memory_order(x.operand.layout))
            layout = layout if x.operand.shape[1] == 1 else into.layout(fusion.result, x.operand.layout)
        else:
            strides = _strides(self.view, range(len(self.view)))
        merged: list[tuple[Extent, Extent]] = []  # counts and strides
        for axis, step, count in (loop for each in memory_order(layout) for loop in self.loops[each]):
            if count != 1:
                stride = step * strides[axis]
                joined = merged.pop()[0] if merged and merged[-1][1] == stride * count else 1
                merged.append((joined * count, stride))
        counts, steps = zip(*merged or [(1, 1)], strict=True)
        start = sum(first * strides[axis] for axis, first in enumerate(self.starts))
        problem = StridedCopy(x.operand.elements, counts, steps, start, fusion.head.dtype)
        return into.as_result(into.step(problem, x)[0], fusion, layout)
