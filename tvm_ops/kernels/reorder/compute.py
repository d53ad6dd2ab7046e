"""A copy from one layout to another."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ops.kernels.stages.markers import Expr, Tensor, index, put, stage
from tvm_ops.kernels.stages.views import View
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.sizes import ceil_div


def reorder(
    problem: Reorder, channel_runs: Sequence[tuple[range, int]], positions: int
) -> tuple[list[Tensor], list[Tensor]]:
    """The operands, and a result stage for each range of channels, which goes in runs of the given length.

    A tile is one run by that many `positions`. The last tile overlaps the one before it, so that none has
    an edge to test for; both write the same values there.
    """
    x, y = View.of(problem.x), View.of(problem.outputs[0])
    planar = problem.out_layout == "NCDHW"

    def part(channels: range, run: int) -> Tensor:
        def copy(item: Expr, tile: Expr, which: Expr, row: Expr, column: Expr) -> Expr:
            first = tirx.min(tile * positions, index(problem.positions - positions))
            channel, position = (row, column) if planar else (column, row)
            at = (item, channels.start + which * run + channel, 0, 0, first + position)
            return put(y.cell(at), x.cell(at)) if x.dtype == y.dtype else y.write(at, x.read(at, "float32"))

        tasks = (problem.batch, ceil_div(problem.positions, positions), len(channels) // run)
        return stage(
            f"from{channels.start}", (*tasks, *((run, positions) if planar else (positions, run))), copy
        )

    return [x.tensor, y.tensor], [part(channels, run) for channels, run in channel_runs]
