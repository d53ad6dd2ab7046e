"""Sums and means over any of a volume's axes, as a node."""

import itertools
import math
from dataclasses import dataclass, replace

from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Fusion, Shape
from tvm_ops.problem.channelwise import ItemSum
from tvm_ops.problem.sizes import Extent, is_open
from tvm_ops.runtime.program import Buffer


@dataclass(frozen=True)
class Total(Operator):
    """Over some axes of NCDHW, of which one at least is longer than a cell. Only the whole sum is divided."""

    axes: tuple[int, ...]
    divisor: Extent = 1

    def shape(self, x: Shape) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x))

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        """A pass for each run of those axes that lie side by side in memory, the outermost first."""
        found = into.volume(fusion.head.inputs[0])
        x = found.operand
        long = [axis for axis in map(PLANAR.index, x.layout) if x.shape[axis] != 1]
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
        layout = into.layout(fusion.result, x.layout)
        found.operand = replace(found.operand, shape=fusion.head.shape, layout=layout)
        return found
