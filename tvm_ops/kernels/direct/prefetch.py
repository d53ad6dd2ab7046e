"""Prefetches that go with each step of a sum.

A burst of them stalls once the core's few miss buffers are full. A layer with little arithmetic for each byte
then takes as long as its traffic and its sums together.
"""

from collections.abc import Sequence

from tvm import tirx

from tvm_ops.kernels.direct.tiling import Blocking
from tvm_ops.kernels.stages.axes import At
from tvm_ops.kernels.stages.markers import Expr, index
from tvm_ops.kernels.stages.prefetch import fetching
from tvm_ops.kernels.stages.views import View
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.base import ITEM_BYTES

Line = tuple[View, Sequence[Expr]]  # by the (n, c, d, h, w) of a cell in it


def lines_from(view: View, cell: Sequence[Expr], elements: int) -> list[Line]:
    """Those of a channels-last run. Its channel may count on through later cells."""
    n, channel, *rest = cell
    line = LINE_BYTES // ITEM_BYTES[view.dtype]
    return [(view, (n, channel + first, *rest)) for first in range(0, elements, line)]


def trickled(tiling: Blocking, at: At, lines: Sequence[Line], value: Expr) -> Expr:
    """`value`, with the lines' prefetches spread over the rows of the register tile."""
    for number, (view, cell) in enumerate(lines):
        row = number * tiling.rows // len(lines)
        value = fetching(view, cell, tirx.And(tirx.EQ(at.row, index(row)), at.column < 1), value)
    return value
