"""Nodes that reduce over windows, or over whole axes."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from tvm_ops.graph.lowering import Lowering, Operator, Unary
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Fusion, Shape, Triple, memory_order
from tvm_ops.problem.base import Axis, Operand
from tvm_ops.problem.channelwise import ItemSum
from tvm_ops.problem.pool import AdaptivePool, Pool
from tvm_ops.problem.sizes import Extent, is_open, surely
from tvm_ops.runtime.program import Buffer


def _formats(x: Operand) -> dict[str, Any]:
    return {"layout": x.layout, "x_dtype": x.dtype, "y_dtype": x.dtype}


@dataclass(frozen=True)
class WindowPooling(Unary):
    """With `ceil_mode` a last window may pass the padding's end, but does not start in the padding."""

    kind: Literal["max", "avg", "lp"]
    kernel: Triple
    stride: Triple
    before: Triple = (0, 0, 0)
    after: Triple = (0, 0, 0)
    dilation: Triple = (1, 1, 1)
    ceil_mode: bool = False
    counts_padding: bool = False  # in an average's divisor
    divisor: int | None = None
    power: float | None = None

    def shape(self, x: Shape) -> Shape:
        size = []
        rows = zip(x[2:], self.kernel, self.stride, self.dilation, self.before, self.after, strict=True)
        for cells, taps, step, gap, before, after in rows:
            reach = (taps - 1) * gap + 1
            beyond = min(after + step - 1, reach - 1) if self.ceil_mode else after
            size.append((before + cells + beyond - reach) // step + 1)
            if surely(size[-1], 0):
                raise ValueError(f"a window of {self.kernel} leaves nothing of a volume of {x[2:]}")
        return (*x[:2], *size)

    def problem(self, x: Any) -> Pool:
        columns = (x.shape[2:], self.shape(x.shape)[2:], self.kernel, self.stride, self.dilation, self.before)
        axes: Any = tuple(map(Axis, *columns))
        counted = self.after if self.counts_padding and self.divisor is None else None
        return Pool(self.kind, x.shape[0], x.shape[1], axes, self.divisor, counted, self.power, **_formats(x))


@dataclass(frozen=True)
class AdaptivePooling(Unary):
    """None in `size` keeps that axis. Global pooling has a size of (1, 1, 1)."""

    kind: Literal["max", "avg"]
    size: tuple[int | None, ...]

    def shape(self, x: Shape) -> Shape:
        return (*x[:2], *(cells if out is None else out for cells, out in zip(x[2:], self.size, strict=True)))

    def problem(self, x: Any) -> AdaptivePool:
        sizes: Any = (x.shape[2:], self.shape(x.shape)[2:])
        return AdaptivePool(self.kind, x.shape[0], x.shape[1], *sizes, **_formats(x))


@dataclass(frozen=True)
class AxisSum(Operator):
    """Over some axes of NCDHW, of which one at least is longer than a cell. Only the whole sum is divided."""

    axes: tuple[int, ...]
    divisor: Extent = 1

    def shape(self, x: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x))

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        """A pass for each run of those axes that lie side by side in memory, the outermost first."""
        found = into.volume(fusion.head.inputs[0])
        x = found.operand
        long = [axis for axis in memory_order(x.layout) if x.shape[axis] != 1]
        runs = [
            (summed, math.prod(x.shape[axis] for axis in axes))
            for summed, axes in itertools.groupby(long, self.axes.__contains__)
        ]
        for at, (summed, count) in enumerate(runs):
            if summed:
                outer = math.prod(cells for gone, cells in runs[:at] if not gone)
                inner = math.prod(cells for _, cells in runs[at + 1 :])
                divisor = 1 if any(later for later, _ in runs[at + 1 :]) else self.divisor
                layout = PLANAR if inner == 1 else CHANNELS_LAST
                problem = ItemSum(outer, inner, (1, 1, count), divisor, is_open(inner), layout=layout)
                (found,) = into.step(problem, found)
        return into.as_result(found, fusion, into.layout(fusion.result, x.layout))


@dataclass(frozen=True)
class MaxIndices(Operator):
    """The flat position of each window's maximum in its channel's volume."""

    pooling: WindowPooling

    def shape(self, x: Shape) -> Shape:
        return self.pooling.shape(x)

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0])
        return into.step(replace(self.pooling.problem(x.operand), indices=True), x)[1]
