"""How a weight gradient's long sum is cut up."""

import math
from dataclasses import dataclass

from tvm_ops.problem.sizes import Extent, ceil_div, is_open

# No float32 sum runs over more blocks than this. Rounds of them are added in float64.
ROUND_BLOCKS = 64


@dataclass(frozen=True)
class Split:
    """A task sums one part of the blocks, for a chunk of a group's channels and a chunk of its filters.

    The order of additions depends on these figures alone, so results repeat on any number of threads.
    """

    blocks: Extent
    wanted_parts: Extent
    groups: int
    channels: Extent
    chunk_channels: int
    filters: Extent
    chunk_filters: int
    lanes: int  # filters in a vector

    @property
    def parts(self) -> Extent:
        if is_open(self.blocks):
            return self.wanted_parts
        return ceil_div(self.blocks, ceil_div(self.blocks, self.wanted_parts))

    @property
    def rounds(self) -> Extent:
        return ceil_div(self.blocks, self.parts * ROUND_BLOCKS)

    @property
    def round_blocks(self) -> Extent:
        return ceil_div(self.blocks, self.parts * self.rounds)

    @property
    def grid(self) -> dict[str, Extent]:
        return {
            "part": self.parts,
            "group": self.groups,
            "channel_chunk": ceil_div(self.channels, self.chunk_channels),
            "filter_chunk": ceil_div(self.filters, self.chunk_filters),
        }

    @property
    def tasks(self) -> Extent:
        return math.prod(self.grid.values())

    @property
    def task_blocks(self) -> float:
        """Typically."""
        return self.blocks / self.parts + 0.5 if is_open(self.blocks) else self.rounds * self.round_blocks
