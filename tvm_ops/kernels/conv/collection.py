"""The end of every weight gradient: adding up rounds and parts, and writing the weight's layout."""

import math
from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import Geometry
from tvm_ops.kernels.conv.phases import view_of
from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.conv.term_by_term import WholeGradient
from tvm_ops.kernels.stages.axes import At, Axes, Stage, Task, each, memory, own_memory, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, also_put, at_most, index, lowered, put
from tvm_ops.kernels.stages.prefetch import claiming
from tvm_ops.kernels.stages.views import View, encode, flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import capped, ceil_div, round_up, smaller, surely

_PIECE_WEIGHTS = 128  # of each filter, in a task that transposes them


class Collection:
    """A task sums the rounds of one part. A second launch merges several parts, or transposes one.

    Zeros stand in for padding and for the rest of a last block, and Winograd's transforms mix the taps. So a
    result that is not finite may be misplaced, and all are then summed term by term.
    """

    summing: Launch
    merging: Launch | None = None
    merged: Stage
    windows: Stage | None = None

    def __init__(self, problem: Conv, machine: Machine, geometry: Geometry, split: Split) -> None:
        self.problem, self.split, self.geometry = problem, split, geometry
        self.term_by_term = WholeGradient(problem, machine)
        x, y = (problem.y, problem.x) if geometry.swapped else (problem.x, problem.y)
        self.x, self.y, self.weight = view_of(x, geometry), View.of(y, geometry.y), flat(problem.weight)
        self.task = Task(**split.grid)
        self.run_lanes = machine.lanes(ITEM_BYTES[problem.sum_dtype]) if geometry.has_filter_runs else 0
        # A few taps are too short a run to write one filter at a time, once the weights outgrow L1.
        is_scattered = math.prod(geometry.kernel) < self.run_lanes
        is_large = not surely(problem.weight.nbytes, machine.l1_bytes)
        self.is_merged = split.parts != 1 or (is_scattered and is_large)
        self._writes_windows = (
            self.run_lanes > 0 and geometry.has_tap_runs and not (is_scattered or self.is_merged)
        )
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
            return put(partial(at), value, valid) if self.is_merged else self._write(at, value, valid)

        def so_far(at: At) -> Expr:
            earlier = te.if_then_else(at.round > 0, running(at, used=0), tirx.const(0, "float64"))
            return round_sum(at).astype("float64") + earlier

        def add_round(at: At) -> Expr:
            if split.rounds == 1:
                return finish(at, round_sum(at), True)
            total = so_far(at)
            carried = put(running(at, used=0), total, at.round < last)
            return carried + finish(at, total.astype(dtype), at.round >= last)

        def window(at: At) -> Expr:
            """Only the last round's is used."""
            if split.rounds == 1:
                return round_sum(at)
            return also_put(running(at, used=0), total := so_far(at), at.round < last, total.astype(dtype))

        outer, last = {"round": split.rounds} | self.chunk, index(split.rounds - 1)
        if self._writes_windows:
            self.windows = stage("windows", outer | taps, window, whole_from="tap_d")
            self.summing = Launch(self.task, self._written_in_runs(outer, self.windows))
        else:
            self.summing = Launch(self.task, stage("result", outer | taps, add_round))
        if self.is_merged and self.run_lanes:
            self._merge_in_runs(partial)
        elif self.is_merged:
            self._merge_in_place(partial)

    def _written_in_runs(self, outer: Axes, windows: Stage) -> Stage:
        """A filter's taps are transposed into vectors, of which the last overlaps the one before."""
        count, lanes = math.prod(self.geometry.kernel), self.run_lanes

        def write(at: At) -> Expr:
            tap = at_most(at.piece * lanes, count - lanes, count) + at.place
            at = at.moved(**self.task, **each("tap", (0, 0, tap)))
            return self._write(at, windows(at), at.round >= index(self.split.rounds - 1))

        own = {"piece": ceil_div(count, lanes), "lane": self.split.lanes, "place": lanes}
        return stage("result", outer | own, write)

    def _merge_in_place(self, partial: Stage) -> None:
        """Each vector of filters is written as it is summed."""
        split = self.split
        grid = {axis: count for axis, count in split.grid.items() if axis != "part"}
        task = Task(**grid, vector=self.chunk["vector"])
        own = (
            {"source_channel": split.chunk_channels}
            | each("tap", self.geometry.kernel)
            | {"lane": split.lanes}
        )
        self.merged = stage("merged", own, lambda at: partial(at, **task), over={"part": split.parts})
        written = stage("result", own, lambda at: self._write(at.moved(**task), self.merged(at), True))
        self.merging = Launch(task, written)

    def _merge_in_runs(self, partial: Stage) -> None:
        """A task transposes a piece of the runs of one vector of filters, and so writes whole lines."""
        split, geometry = self.split, self.geometry
        run, vectors = geometry.filter_stride, self.chunk["vector"]
        piece = round_up(capped(_PIECE_WEIGHTS, run), self.run_lanes)
        task = Task(
            group=split.groups, vector=ceil_div(split.filters, split.lanes), piece=ceil_div(run, piece)
        )

        def term(at: At) -> Expr:
            place = at_most(task.piece * piece + at.place, run - 1, task.grid["piece"] * piece - 1)
            channel, taps = geometry.within_filter(place, lowered)
            return partial(
                at, **each("tap", taps), group=task.group,
                channel_chunk=channel // split.chunk_channels, source_channel=channel % split.chunk_channels,
                filter_chunk=task.vector // vectors, vector=task.vector % vectors,
            )  # fmt: skip

        def write(at: At) -> Expr:
            filter_, place = task.vector * split.lanes + at.lane, task.piece * piece + at.place
            offset = task.group * lowered(geometry.group_stride) + filter_ * lowered(run) + place
            return self._put(
                offset, self.merged(at), all_of(filter_ < lowered(split.filters), place < lowered(run))
            )

        self.merged = stage("merged", {"place": piece, "lane": split.lanes}, term, {"part": split.parts})
        self.merging = Launch(task, stage("result", {"lane": split.lanes, "place": piece}, write))

    def _write(self, at: At, value: Expr, valid: Expr) -> Expr:
        split = self.split
        channel = at.channel_chunk * split.chunk_channels + at.source_channel
        filter_ = at.filter_chunk * split.chunk_filters + at.vector * split.lanes + at.lane
        # Across groups there is one group of all the filters, and that leaves the offset the same.
        offset = self.geometry.weight_offset(at.group, channel, filter_, at.each("tap"), lowered)
        exists = self.geometry.has_weight(channel, at.each("tap"))
        valid = all_of(valid, channel < lowered(split.channels), filter_ < lowered(split.filters), *exists)
        return self._put(offset, value, valid)

    def _put(self, offset: Expr, value: Expr, valid: Expr) -> Expr:
        written = put(self.weight(offset=offset), encode(value, self.problem.weight_dtype), valid)
        return written + Finding.SOME_TERMS.note_unless_finite(value, valid)
