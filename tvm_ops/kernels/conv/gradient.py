"""The end of every weight gradient: adding up rounds and parts, and writing the weight's layout."""

from collections.abc import Callable, Sequence

from tvm import te

from tvm_ops.kernels.conv.geometry import Geometry
from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.stages.markers import (
    Expr,
    Tensor,
    all_of,
    index,
    over,
    put,
    report_non_finite,
    stage,
    status_word,
)
from tvm_ops.kernels.stages.views import View, encode, flat
from tvm_ops.problem.conv import Conv

# ((task..., round), filter vector and channel in the chunk, taps, lane) -> that round's sum
RoundSum = Callable[[Sequence[Expr], Expr, Expr, Sequence[Expr], Expr], Expr]


def block_number(split: Split, lead: Sequence[Expr]) -> Expr:
    """Of (task..., round, block). One past the last lies outside the volume and adds nothing."""
    return (lead[0] * split.rounds + lead[4]) * split.round_blocks + lead[5]


def next_block(lead: Sequence[Expr]) -> Sequence[Expr]:
    return (*lead[:5], lead[5] + 1)


class GradientCompute:
    """`collector` reads the rounds. It is indexed (task..., filter vector, channel, taps..., lane)."""

    def __init__(self, problem: Conv, geometry: Geometry, split: Split, reports: bool) -> None:
        self.problem, self.split, self.geometry = problem, split, geometry
        x, y = (problem.y, problem.x) if geometry.swapped else (problem.x, problem.y)
        self.x, self.y = View.of(x, geometry.x), View.of(y, geometry.y)
        self.weight = flat(problem.weight)
        self.status = status_word() if reports else None

    @property
    def tensors(self) -> list[Tensor]:
        volumes = (self.y, self.x) if self.geometry.swapped else (self.x, self.y)
        return [
            *(view.tensor for view in volumes),
            self.weight,
            *([] if self.status is None else [self.status]),
        ]

    def collect(self, round_sum: RoundSum) -> None:
        split = self.split
        inner = (split.chunk_filters // split.lanes, split.chunk_channels, *self.geometry.kernel, split.lanes)
        dtype = "float64" if split.rounds > 1 else self.problem.sum_dtype

        def read(indices: Sequence[Expr], round_: Expr) -> Expr:
            vector, channel, *taps, lane = indices[4:]
            return round_sum((*indices[:4], round_), vector, channel, taps, lane).astype(dtype)

        if split.parts == split.rounds == 1:
            self.result = stage(
                "result", (*split.tasks, *inner), lambda *i: self._write(i[1:], read(i, index(0)))
            )
            self.collector = self.result
            return
        round_, part = over(split.rounds, "round"), over(split.parts, "part")
        self.collector = stage("partial", (*split.tasks, *inner), lambda *i: te.sum(read(i, round_), round_))
        shape = (*split.tasks[1:], *inner)
        merged = stage("merged", shape, lambda *i: te.sum(self.collector[(part, *i)], part))
        self.result = stage("result", shape, lambda *i: self._write(i, merged[i]))

    def _write(self, indices: Sequence[Expr], value: Expr) -> Expr:
        split, (group, channel_chunk, filter_chunk, vector, channel, *taps, lane) = self.split, indices
        channel = channel_chunk * split.chunk_channels + channel
        filter_ = filter_chunk * split.chunk_filters + vector * split.lanes + lane
        # Across groups there is one group of all the filters, and that leaves the offset the same.
        cell = self.weight[index(self.geometry.weight_offset(group, channel, filter_, taps))]
        valid = all_of(channel < split.channels, filter_ < split.filters)
        written = put(cell, encode(value, self.problem.weight_dtype), valid)
        return written if self.status is None else written + report_non_finite(self.status, value, valid)
