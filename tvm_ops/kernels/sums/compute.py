"""Sums over a volume's positions, in blocks and in an order that no thread count changes."""

from tvm import te, tirx

from tvm_ops.kernels.stages.markers import Expr, Tensor, index, only_if, over, stage
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.sums.tiling import Summation
from tvm_ops.problem.base import Operand


def channel_sum(x: Operand, result: Operand, cut: Summation, divisor: int) -> tuple[list[Tensor], Tensor]:
    """Sums a block in x's own precision, a task's blocks in float64, and then the tasks."""
    source, target = View.of(x), View.of(result)
    channels, positions = x.shape[1], x.shape[-1]
    dtype = "float64" if x.dtype == "float64" else "float32"
    tasks = (cut.results, cut.channel_tiles, cut.parts)
    row, turn = over(cut.rows, "row"), over(cut.turns, "turn")

    def block_sum(group: Expr, tile: Expr, part: Expr, step: Expr, vector: Expr, lane: Expr) -> Expr:
        block = part * cut.turns + step
        item, first = group * cut.items + block // cut.blocks, block % cut.blocks * cut.rows + row
        if cut.planar:
            channel, position = tile, first * cut.width + lane
            needed, live = first * cut.width < positions, position < positions
        else:
            channel, position = (tile * cut.vectors + vector) * cut.width + lane, first
            needed, live = position < positions, channel < channels
        value = source.read((item, channel, 0, 0, position), dtype, live)
        return te.sum(only_if(tirx.And(needed, block < cut.items * cut.blocks), value), axis=row)

    blocks = stage("blocks", (*tasks, cut.turns, cut.vectors, cut.width), block_sum)
    lanes = stage(
        "lanes",
        (*tasks, cut.vectors, cut.width),
        lambda *at: te.sum(blocks[(*at[:3], turn, *at[3:])].astype("float64"), axis=turn),
    )
    # Lanes are channels, or else positions that are still to be added up.
    kept = (1, 1) if cut.planar else (cut.vectors, cut.width)

    def task_sum(*at: Expr) -> Expr:
        return (
            _pairwise([lanes[(*at[:4], index(lane))] for lane in range(cut.width)])
            if cut.planar
            else lanes[at]
        )

    partial = stage("partial", (*tasks, *kept), task_sum)
    part = over(cut.parts, "part")
    shape = (*tasks[:2], *kept)
    total = stage("total", shape, lambda *at: te.sum(partial[(*at[:2], part, *at[2:])], axis=part))

    def write(group: Expr, tile: Expr, vector: Expr, lane: Expr) -> Expr:
        channel = (tile * kept[0] + vector) * kept[1] + lane
        mean = total[group, tile, vector, lane] * tirx.const(1 / divisor, "float64")
        return target.write((group, channel, 0, 0, 0), mean, channel < channels)

    return [source.tensor, target.tensor], stage("result", shape, write)


def _pairwise(terms: list[Expr]) -> Expr:
    half = len(terms) // 2
    return _pairwise(terms[:half]) + _pairwise(terms[half:]) if half else terms[0]
