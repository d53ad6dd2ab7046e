"""The end of every weight gradient: adding up rounds and parts, and writing the weight's layout."""

import math
from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import Geometry
from tvm_ops.kernels.conv.phases import view_of
from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.conv.term_by_term import WholeGradient
from tvm_ops.kernels.stages.axes import At, Stage, Task, each, memory, own_memory, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, put
from tvm_ops.kernels.stages.prefetch import claiming
from tvm_ops.kernels.stages.views import View, encode, flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import smaller


class Collection:
    """A task sums the rounds of one part. If there are several parts, a second launch merges them.

    Zeros stand in for padding and for the rest of a last block, and Winograd's transforms mix the taps. So a
    result that is not finite may be misplaced, and all are then summed term by term.
    """

    summing: Launch
    merging: Launch | None = None
    merged: Stage

    def __init__(self, problem: Conv, machine: Machine, geometry: Geometry, split: Split) -> None:
        self.problem, self.split, self.geometry = problem, split, geometry
        self.term_by_term = WholeGradient(problem, machine)
        x, y = (problem.y, problem.x) if geometry.swapped else (problem.x, problem.y)
        self.x, self.y, self.weight = view_of(x, geometry), View.of(y, geometry.y), flat(problem.weight)
        self.task = Task(**split.grid)
        self.blocks = {"round": split.rounds, "block": split.round_blocks}
        self.chunk = {"vector": split.chunk_filters // split.lanes, "source_channel": split.chunk_channels}
        self.first_channel = (
            self.task.group * lowered(split.channels) + self.task.channel_chunk * split.chunk_channels
        )
        self.first_filter = (
            self.task.group * lowered(split.filters) + self.task.filter_chunk * split.chunk_filters
        )

    @property
    def launches(self) -> list[Launch]:
        return [self.summing, *filter(None, [self.merging]), self.term_by_term.launch]

    def block_number(self, at: At) -> Expr:
        """One past the last lies outside the volume and adds nothing."""
        return (self.task.part * lowered(self.split.rounds) + at.round) * lowered(
            self.split.round_blocks
        ) + at.block

    def round_total(self, sums: Stage) -> Stage:
        """The register tiles of a round's blocks, added up. Each fetches the next one's total."""
        axes = {axis: extent for axis, extent in sums.axes.items() if axis != "block"}
        blocks = {"block": self.split.round_blocks}
        tile = math.prod(list(axes.values())[list(axes).index("row") :])
        return stage("total", axes, lambda at: claiming(sums(at), tile), blocks, whole_from=list(axes)[1])

    def collect(self, round_sum: Callable[[At], Expr]) -> None:
        """`round_sum` goes by round, vector, source_channel, the taps and lane."""
        split, dtype = self.split, self.problem.sum_dtype
        taps = each("tap", self.geometry.kernel) | {"lane": split.lanes}
        partial = memory("partial", split.grid | self.chunk | taps, dtype)
        running = own_memory("running", {"used": smaller(split.rounds - 1, 1)} | self.chunk | taps, "float64")

        def finish(at: At, value: Expr, valid: Expr) -> Expr:
            at = at.moved(**self.task)
            return self._write(at, value, valid) if split.parts == 1 else put(partial(at), value, valid)

        def add_round(at: At) -> Expr:
            if split.rounds == 1:
                return finish(at, round_sum(at), True)
            earlier, last = running(at, used=0), index(split.rounds - 1)
            total = round_sum(at).astype("float64") + te.if_then_else(
                at.round > 0, earlier, tirx.const(0, "float64")
            )
            return put(earlier, total, at.round < last) + finish(at, total.astype(dtype), at.round >= last)

        self.summing = Launch(
            self.task, stage("result", {"round": split.rounds} | self.chunk | taps, add_round)
        )
        if split.parts != 1:
            task = Task(**{axis: count for axis, count in split.grid.items() if axis != "part"}, **self.chunk)
            self.merged = stage("merged", taps, lambda at: partial(at, **task), over={"part": split.parts})
            written = stage("result", taps, lambda at: self._write(at.moved(**task), self.merged(at), True))
            self.merging = Launch(task, written)

    def _write(self, at: At, value: Expr, valid: Expr) -> Expr:
        split = self.split
        channel = at.channel_chunk * split.chunk_channels + at.source_channel
        filter_ = at.filter_chunk * split.chunk_filters + at.vector * split.lanes + at.lane
        # Across groups there is one group of all the filters, and that leaves the offset the same.
        cell = self.weight(
            offset=self.geometry.weight_offset(at.group, channel, filter_, at.each("tap"), lowered)
        )
        exists = self.geometry.has_weight(channel, at.each("tap"))
        valid = all_of(valid, channel < lowered(split.channels), filter_ < lowered(split.filters), *exists)
        written = put(cell, encode(value, self.problem.weight_dtype), valid)
        return written + Finding.SOME_TERMS.note_unless_finite(value, valid)
