"""The cells of a row under a strip, loaded into registers."""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Axes, stage
from tvm_ops.kernels.stages.markers import Expr, all_of, dtype_of, index, lowered, only_if
from tvm_ops.kernels.stages.views import View, decode
from tvm_ops.kernels.strips.tiling import Strips


class Rows:
    """`cells` holds `count` cells from `first`, and zeros beyond the row's ends and the last channel.

    Those come from masked loads, since a branch for each cell would end the run of products. The `live` lanes
    go through a table, which keeps TVM from turning the masks back into branches.
    """

    def __init__(
        self, name: str, tiling: Strips, view: View, outer: Axes, rows: Axes, count: int,
        first: Callable[[At], Expr], row: Callable[[At], Sequence[Expr]], needed: Callable[[At], Expr],
    ) -> None:  # fmt: skip
        """`first` and the axis `vector` go by the `outer` axes, and the (n, d, h) of `row` by `rows` too."""
        lanes, width = tiling.lanes, lowered(view.strided.shape[4])

        def live(at: At) -> Expr:
            cell, left = first(at) + at.cell, lowered(tiling.channels) - at.vector * lanes
            inside = all_of(cell >= 0, cell < width)
            return tirx.Select(inside, tirx.min(left, index(lanes)), index(0)).astype("int32")

        def load(at: At) -> Expr:
            n, d, h = row(at)
            place = (n, at.vector * lanes + at.lane, d, h, first(at) + at.cell)
            valid = at.lane.astype("int32") < self.live(at)
            if not tiling.machine.has_mask_registers:
                return only_if(needed(at), view.read(place, tiling.problem.sum_dtype, valid))
            # Those mask a load of narrow values too, which then needs no branch.
            stored = view.cell(place)
            stored = te.if_then_else(valid, stored, tirx.const(0, dtype_of(stored)))
            return only_if(needed(at), decode(stored, view.dtype, tiling.problem.sum_dtype))

        self.live = stage(f"{name}_live", outer | {"cell": count}, live, whole_from="cell")
        self.cells = stage(name, outer | rows | {"cell": count, "lane": lanes}, load, whole_from="cell")


def turned(lane: Expr, turn: Expr, turns: int) -> Expr:
    """The lane that many places further on in its group."""
    return lane if turns == 1 else lane // turns * turns + (lane + turn) % turns
