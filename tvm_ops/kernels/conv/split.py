"""How a weight gradient's long sum is cut up."""

import math
from dataclasses import dataclass

from tvm_ops.kernels.direct.tiling import Across, Blocking
from tvm_ops.machine.table import Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div

# No float32 sum runs over more blocks than this. Rounds of them are added in float64.
_BLOCKS_PER_ROUND = 64


@dataclass(frozen=True)
class Split:
    """A task sums one part of the blocks, for a chunk of a group's channels and a chunk of its filters.

    The order of additions depends on these figures alone, so results repeat on any number of threads.
    """

    blocks: int
    wanted_parts: int
    groups: int
    channels: int
    chunk_channels: int
    filters: int
    chunk_filters: int
    lanes: int  # filters in a vector

    @property
    def parts(self) -> int:
        return ceil_div(self.blocks, ceil_div(self.blocks, self.wanted_parts))

    @property
    def rounds(self) -> int:
        return ceil_div(self.blocks, self.parts * _BLOCKS_PER_ROUND)

    @property
    def round_blocks(self) -> int:
        return ceil_div(self.blocks, self.parts * self.rounds)

    @property
    def tasks(self) -> tuple[int, int, int, int]:
        chunks = ceil_div(self.channels, self.chunk_channels), ceil_div(self.filters, self.chunk_filters)
        return (self.parts, self.groups, *chunks)


class GradientTiling(Blocking):
    """The direct weights contraction. A register tile's rows are (tap, channel) pairs."""

    def __init__(
        self, problem: Conv, machine: Machine, across: Across, knobs: Knobs, literal: bool = False
    ) -> None:
        super().__init__(problem, machine, across, knobs)
        geometry = self.geometry
        self.literal = literal
        self.planar_patch = across == "width" or (across == "filters" and geometry.x.planar)
        in_place = not knobs["staged"] and problem.x_dtype == problem.y_dtype == problem.sum_dtype
        # Masked loads would take registers from the sums.
        ragged = self.filters % self.tile_filters or geometry.axes[3].out % self.width_lanes
        self.staged_grad = not in_place or bool(ragged) or geometry.y.planar != (across == "width")
        self.staged = not in_place or across != "filters" or any(sweep.padded for sweep in geometry.sweeps)
        channels = min(knobs["channels"], geometry.channels)
        self.split = Split(
            math.prod(self.blocks), knobs["parts"], self.groups, geometry.channels, channels,
            self.filters, self.chunk_filters, self.filter_lanes,
        )  # fmt: skip
        self.pairs = math.prod(geometry.kernel) * channels
        self.rows = min(self.rows, self.pairs)
        self.row_tiles = ceil_div(self.pairs, self.rows)
