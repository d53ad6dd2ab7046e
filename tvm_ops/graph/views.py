"""Where the cells of a value lie in the memory of an earlier one, if only strided copies come between."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import CHANNELS_LAST, Fusion, Input, Node, Shape, memory_order
from tvm_ops.graph.rearrangement import Loop, Rearrangement
from tvm_ops.problem.sizes import Extent, exact_quotient
from tvm_ops.runtime.program import Buffer

_MOST_COPIES = 16  # that are seen through, since a file may chain any number


class Run(NamedTuple):
    """More than one cell, `stride` elements apart."""

    cells: Extent
    stride: Extent


Runs = tuple[Run, ...]  # nested, outermost first


def _merged(runs: Sequence[Run]) -> Runs:
    found: list[Run] = []
    for cells, stride in runs:
        if cells != 1:
            outer = found.pop().cells if found and found[-1].stride == stride * cells else 1
            found.append(Run(outer * cells, stride))
    return tuple(found)


@dataclass(frozen=True)
class View:
    """An array in the memory of `value`, which lies in `layout`. An axis may take several strides."""

    value: int
    layout: str
    axes: tuple[Runs, ...]
    start: Extent = 0

    @staticmethod
    def dense(value: int, layout: str, shape: Shape) -> "View":
        """In C order."""
        runs = (Run(cells, math.prod(shape[axis + 1 :])) for axis, cells in enumerate(shape))
        return View(value, layout, tuple(_merged([run]) for run in runs))

    @property
    def runs(self) -> Runs:
        return _merged([*itertools.chain(*self.axes)])

    @property
    def strides(self) -> tuple[Extent, ...] | None:
        """One for each axis, if that will do."""
        if any(len(runs) > 1 for runs in self.axes):
            return None
        return tuple(runs[0].stride if runs else 0 for runs in self.axes)

    def transposed(self, order: Sequence[int]) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def broadcast(self, shape: Shape) -> "View":
        axes = zip(((),) * (len(shape) - len(self.axes)) + self.axes, shape, strict=True)
        return replace(self, axes=tuple(runs or _merged([Run(cells, 0)]) for runs, cells in axes))

    def reshaped(self, shape: Shape) -> "View | None":
        """To as many elements. None if an axis would end in the middle of a stride."""
        left, axes = list(self.runs), list[Runs]()
        for axis in reversed(range(len(shape))):
            wanted: Extent = shape[axis]
            taken: list[Run] = []
            while wanted != 1:
                if not left:
                    return None
                cells, stride = left.pop()
                # The outermost run holds all that is left, even if no formula shows it.
                rest = exact_quotient(cells, wanted) if left else math.prod(shape[:axis])
                if rest is not None:
                    left += _merged([Run(rest, stride * wanted)])
                    cells = wanted
                taken.insert(0, Run(cells, stride))
                if (wanted := exact_quotient(wanted, cells)) is None:
                    return None
            axes.insert(0, tuple(taken))
        return None if left else replace(self, axes=tuple(axes))

    def rearranged(self, copy: Rearrangement) -> "View | None":
        """Of that copy's result, if this is of its source."""
        source: View | None = self
        if copy.view is not None:
            source = self.transposed(memory_order(copy.layout or self.layout)).reshaped(copy.view)
        return source and source._looped(copy.loops, copy.starts)

    def _looped(self, loops: Sequence[Sequence[Loop]], starts: Sequence[Extent]) -> "View | None":
        cut = {axis for axis, first in enumerate(starts) if first != 0}

        def runs_of(loop: Loop) -> Runs:
            own = self.axes[loop.axis] if loop.step != 0 and loop.count != 1 else ()
            if loop.step == 1 and loop.count == math.prod(run.cells for run in own):
                return own
            cut.update([loop.axis] * bool(own))
            return (Run(loop.count, own[0].stride * loop.step if own else 0),)

        axes = tuple(_merged([run for loop in nested for run in runs_of(loop)]) for nested in loops)
        if any(len(self.axes[axis]) > 1 for axis in cut):
            return None
        start = sum(
            first * run.stride for first, runs in zip(starts, self.axes, strict=False) for run in runs
        )
        return replace(self, axes=axes, start=self.start + start)


def _whole(value: int, shape: Shape, layout: str) -> View:
    order = memory_order(layout)
    in_memory = View.dense(value, layout, tuple(shape[axis] for axis in order))
    return in_memory.transposed([order.index(axis) for axis in range(5)])


def view_of(nodes: Sequence[Node], value: int, layout: str = CHANNELS_LAST) -> View:
    """A volume's five axes, from as far back as they can be followed.

    Layouts are chosen later, so `layout` is a guess for whatever is computed. A wrong one costs a copy.
    """
    copies: list[int] = []
    while isinstance(nodes[value].operator, Rearrangement) and len(copies) < _MOST_COPIES:
        copies.append(value)
        value = nodes[value].inputs[0]
    source = nodes[value]
    view = _whole(
        value, source.shape, source.operator.layout if isinstance(source.operator, Input) else layout
    )
    for copy in reversed(copies):
        view = view.rearranged(nodes[copy].operator) or _whole(copy, nodes[copy].shape, layout)
    return view


@dataclass(frozen=True)
class Restriding(Operator):
    """Several Rearrangements as one. Each of `views` is the result, if its source has that view's layout."""

    views: tuple[View, ...]

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        layout = into.stored(fusion.head.inputs[0]).operand.layout
        view = next((each for each in self.views if each.layout == layout), self.views[0])
        loops = tuple(tuple(Loop(0, stride, cells) for cells, stride in runs) for runs in view.axes)
        whole = (math.prod(into.nodes[view.value].shape),)
        return Rearrangement(loops, (view.start,), whole, view.layout).lower(into, fusion)
