"""Prefetches for a kernel that goes through channels-last rows a vector of channels at a time."""

from collections.abc import Callable, Sequence

from tvm_ops.kernels.stages.axes import At, Axes, Stage, stage
from tvm_ops.kernels.stages.markers import Expr, lowered, only_if
from tvm_ops.kernels.stages.prefetch import prefetch
from tvm_ops.kernels.stages.views import View
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.sizes import ceil_div, usual


def runs_ahead(
    view: View, outer: Axes, runs: int, cells: int, start: Callable[[At], Sequence[Expr]],
    needed: Callable[[At], Expr],
) -> Stage:  # fmt: skip
    """All channels of some runs of cells, in order, with a share for each step of the outer axis `vector`.

    `start` gives the (n, d, h, w) where the run `piece` starts.
    """
    line = LINE_BYTES // ITEM_BYTES[view.dtype]
    share = ceil_div(cells * usual(view.strided.shape[1]), usual(outer["vector"]) * line)

    def fetch(at: At) -> Expr:
        n, *cell = start(at)
        offset = view.strided.offset((n, 0, *cell), lowered) + (at.vector * share + at.piece_line) * line
        return only_if(needed(at), prefetch(view.memory(offset=offset)))

    axes = outer | {"piece": runs, "piece_line": share}
    return stage(f"{view.memory.name}_ahead", axes, fetch, whole_from="piece")
