"""Sums over a volume's positions, in blocks and in an order that no thread count changes."""

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Coordinates, Task, memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if, put
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.sums.tiling import ROWS_TOGETHER, Summation
from tvm_ops.problem.base import Operand
from tvm_ops.problem.sizes import Extent


class BlockSums:
    """Sums a block in x's own precision and a task's blocks in float64. A second launch adds the tasks."""

    def __init__(self, x: Operand, result: Operand, cut: Summation, divisor: Extent) -> None:
        source, target = View.of(x), View.of(result)
        channels, positions = x.shape[1], lowered(x.shape[-1])
        dtype = "float64" if x.dtype == "float64" else "float32"
        task = Task(result=cut.results, tile=cut.channel_tiles, part=cut.parts)
        turns, lanes = {"turn": cut.turns}, {"vector": cut.vectors, "lane": cut.width}
        self.places = Coordinates.of(
            turns, 1, lambda at: task.part * lowered(cut.turns) + at.turn, (cut.items, cut.blocks)
        )

        def term(at: At) -> Expr:
            item, block = self.places(at)
            row = block * lowered(cut.rows) + at.rows * ROWS_TOGETHER + at.row
            if cut.planar:
                channel, position = task.tile, row * cut.width + at.lane
                needed, live = row * cut.width < positions, position < positions
            else:
                channel, position = (task.tile * cut.vectors + at.vector) * cut.width + at.lane, row
                needed, live = position < positions, channel < channels
            value = source.read((task.result + item, channel, 0, 0, position), dtype, live)
            exists = task.part * lowered(cut.turns) + at.turn < lowered(cut.items * cut.blocks)
            return only_if(all_of(needed, exists), value)

        self.blocks = stage(
            "blocks", turns | lanes, term, {"rows": cut.rows // ROWS_TOGETHER, "row": ROWS_TOGETHER}
        )
        self.lanes = stage("lanes", lanes, lambda at: self.blocks(at).astype("float64"), turns)
        # Lanes are channels, or else positions that are still to be added up.
        kept = dict.fromkeys(lanes, 1) if cut.planar else lanes
        partial = memory("partial", task.grid | kept, "float64")

        def task_sum(at: At) -> Expr:
            return (
                _pairwise([self.lanes(at, lane=lane) for lane in range(cut.width)])
                if cut.planar
                else self.lanes(at)
            )

        def write(task: Task, at: At, total: Expr) -> Expr:
            channel = (task.tile * kept["vector"] + at.vector) * kept["lane"] + at.lane
            mean = total * (tirx.const(1, "float64") / index(divisor).astype("float64"))
            return target.write((task.result, channel, 0, 0, 0), mean, channel < channels)

        if cut.parts == 1:
            self.launches = [Launch(task, stage("result", kept, lambda at: write(task, at, task_sum(at))))]
            return
        last = Task(result=cut.results, tile=cut.channel_tiles)
        self.total = stage("total", kept, lambda at: partial(at, **last), {"part": cut.parts})
        self.launches = [
            Launch(task, stage("result", kept, lambda at: put(partial(at, **task), task_sum(at)))),
            Launch(last, stage("result", kept, lambda at: write(last, at, self.total(at)))),
        ]


def _pairwise(terms: list[Expr]) -> Expr:
    half = len(terms) // 2
    return _pairwise(terms[:half]) + _pairwise(terms[half:]) if half else terms[0]
