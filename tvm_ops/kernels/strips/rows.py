"""The cells of a row under a strip, loaded into registers."""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Axes, stage
from tvm_ops.kernels.stages.magnitudes import bits_type
from tvm_ops.kernels.stages.markers import Expr, all_of, at_most, dtype_of, index, lowered, only_if
from tvm_ops.kernels.stages.views import View, decode
from tvm_ops.kernels.strips.tiling import Strips


class Rows:
    """`cells` holds `count` cells from `first`, and zeros beyond the row's ends and the last channel.

    A cell beyond the ends reads the nearest one and masks that: a branch would end the run of products, and
    AMD's cores fetch nothing ahead of masked loads. `offsets` and `live` lanes go through tables, which keeps
    TVM from turning the masks back into branches and leaves a cell's address no instruction.
    """

    def __init__(
        self, name: str, tiling: Strips, view: View, outer: Axes, rows: Axes, count: int,
        first: Callable[[At], Expr], start: Callable[[At], Expr], needed: Callable[[At], Expr],
    ) -> None:  # fmt: skip
        """`first` and the axis `vector` go by the `outer` axes, and a row's `start` by `rows` too."""
        lanes, width, dtype = tiling.lanes, index(view.strided.shape[4]), tiling.problem.sum_dtype
        bits = bits_type(dtype) if tiling.steps_back else "int32"

        def offset(at: At) -> Expr:
            cell = first(at) + at.cell
            nearest = tirx.min(tirx.max(cell, index(0)), width - 1) if tiling.steps_back else cell
            return nearest * lowered(tiling.channels)

        def live(at: At) -> Expr:
            """All bits set, or for a masked load the count of its lanes."""
            cell, left = first(at) + at.cell, lowered(tiling.channels) - at.vector * lanes
            inside = index(-1) if tiling.steps_back else tirx.min(left, index(lanes))
            return tirx.Select(all_of(cell >= 0, cell < width), inside, index(0)).astype(bits)

        def load(at: At) -> Expr:
            place = (0, start(at) + channel_of(tiling, at) + self.offsets(at), 0, 0, 0)
            if tiling.steps_back:
                value = tirx.reinterpret(bits, view.read(place, dtype))
                return only_if(needed(at), tirx.reinterpret(dtype, value & self.live(at)))
            valid = at.lane.astype(bits) < self.live(at)
            if not tiling.machine.has_mask_registers:
                return only_if(needed(at), view.read(place, dtype, valid))
            # Those mask a load of narrow values too, which then needs no branch.
            stored = view.cell(place)
            stored = te.if_then_else(valid, stored, tirx.const(0, dtype_of(stored)))
            return only_if(needed(at), decode(stored, view.dtype, dtype))

        self.offsets = stage(f"{name}_offsets", outer | {"cell": count}, offset, whole_from="cell")
        self.live = stage(f"{name}_live", outer | {"cell": count}, live, whole_from="cell")
        self.cells = stage(name, outer | rows | {"cell": count, "lane": lanes}, load, whole_from="cell")


def channel_of(tiling: Strips, at: At) -> Expr:
    """Of the axes `vector` and `lane`."""
    first, last = at.vector * tiling.lanes, (tiling.vectors - 1) * tiling.lanes
    return (at_most(first, tiling.channels - tiling.lanes, last) if tiling.steps_back else first) + at.lane


def start_of(view: View, row: Sequence[Expr]) -> Expr:
    """The offset of the row at (n, d, h)."""
    n, d, h = row
    return index(view.strided.offset((n, 0, d, h, 0), lowered))


def turned(lane: Expr, turn: Expr, turns: int) -> Expr:
    """The lane that many places further on in its group."""
    return lane if turns == 1 else lane // turns * turns + (lane + turn) % turns
