"""Sums over a volume's positions, in blocks and in an order that no thread count changes."""

import math

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Coordinates, Task, memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if, put
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.sums.tiling import ROWS_TOGETHER, Summation
from tvm_ops.problem.base import Operand
from tvm_ops.problem.sizes import Extent, divides, is_open


class BlockSums:
    """Sums a block in x's own precision and a task's blocks in float64. A second launch adds the tasks."""

    def __init__(self, x: Operand, result: Operand, cut: Summation, divisor: Extent) -> None:
        source, target = View.of(x), View.of(result)
        channels, positions = lowered(x.shape[1]), lowered(x.shape[-1])
        dtype = "float64" if x.dtype == "float64" else "float32"
        task = Task(result=cut.results, tile=cut.channel_tiles, part=cut.parts)
        turns, lanes = {"turn": cut.turns}, {"vector": cut.vectors, "lane": cut.width}
        self.places = Coordinates.of(
            turns, 1, lambda at: task.part * lowered(cut.turns) + at.turn, (cut.items, cut.blocks)
        )

        def term(at: At) -> Expr:
            item, block = self.places(at)
            first_row = block * lowered(cut.rows) + at.rows * ROWS_TOGETHER
            first_channel = (task.tile * lowered(cut.vectors) + at.vector) * cut.width

            def read(row: Expr) -> Expr:
                channel, position = first_channel + at.lane, row
                if cut.planar:
                    channel, position = task.tile, row * cut.width + at.lane
                live = all_of(position < positions, cut.planar or whole_vectors or channel < channels)
                return source.read((task.result + item, channel, 0, 0, position), dtype, live)

            needed = all_of(
                task.part * lowered(cut.turns) + at.turn < lowered(cut.items * cut.blocks),
                first_row * (cut.width if cut.planar else 1) < positions,
                cut.planar or first_channel < channels,
            )
            return only_if(needed, _pairwise([read(first_row + row) for row in range(ROWS_TOGETHER)]))

        whole_vectors = divides(cut.width, x.shape[1])
        self.blocks = stage("blocks", turns | lanes, term, {"rows": cut.rows // ROWS_TOGETHER})
        self.lanes = stage("lanes", lanes, lambda at: self.blocks(at).astype("float64"), turns)
        # Lanes are channels, or else positions that are still to be added up.
        kept = dict.fromkeys(lanes, 1) if cut.planar else lanes
        # Open channels may be far fewer than a tile's, so only those that exist have room.
        room = x.shape[1] if is_open(x.shape[1]) else cut.channel_tiles * math.prod(kept.values())
        partial = memory("partial", {"result": cut.results, "part": cut.parts, "channel": room}, "float64")

        def channel_of(task: Task, at: At) -> Expr:
            return (task.tile * lowered(kept["vector"]) + at.vector) * kept["lane"] + at.lane

        def kept_sum(task: Task, at: At, part: Expr) -> tuple[Expr, Expr]:
            """Its cell, and whether that exists."""
            channel = channel_of(task, at)
            exists = channel < channels if is_open(room) else True
            return partial(result=task.result, part=part, channel=channel), exists

        def task_sum(at: At) -> Expr:
            return (
                _pairwise([self.lanes(at, lane=lane) for lane in range(cut.width)])
                if cut.planar
                else self.lanes(at)
            )

        def write(task: Task, at: At, total: Expr) -> Expr:
            channel, mean = channel_of(task, at), total / index(divisor).astype("float64")
            return target.write((task.result, channel, 0, 0, 0), mean, channel < channels)

        if cut.parts == 1:
            self.launches = [Launch(task, stage("result", kept, lambda at: write(task, at, task_sum(at))))]
            return
        last = Task(result=cut.results, tile=cut.channel_tiles)

        def keep(at: At) -> Expr:
            cell, exists = kept_sum(task, at, task.part)
            return put(cell, task_sum(at), exists)

        def recall(at: At) -> Expr:
            cell, exists = kept_sum(last, at, at.part)
            return cell if exists is True else te.if_then_else(exists, cell, tirx.const(0, "float64"))

        self.total = stage("total", kept, recall, {"part": cut.parts})
        self.launches = [
            Launch(task, stage("result", kept, keep)),
            Launch(last, stage("result", kept, lambda at: write(last, at, self.total(at)))),
        ]


def _pairwise(terms: list[Expr]) -> Expr:
    half = len(terms) // 2
    return _pairwise(terms[:half]) + _pairwise(terms[half:]) if half else terms[0]
