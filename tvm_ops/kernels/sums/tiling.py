"""How a sum over positions is cut into blocks and tasks."""

from dataclasses import dataclass

from tvm_ops.problem.sizes import Extent, ceil_div

ROWS_TOGETHER = 8  # added up in registers, between two visits to a block's sums


@dataclass(frozen=True)
class Summation:
    """Each of `results` sums per channel covers `items` volumes of `blocks` blocks of `rows` rows.

    A row is one vector of positions if `planar`, and else `vectors` vectors of channels at one position.
    The blocks of one sum are shared among `parts` tasks.
    """

    results: Extent
    items: Extent
    blocks: Extent
    rows: Extent
    planar: bool
    channel_tiles: Extent
    vectors: Extent
    width: int
    parts: Extent

    @property
    def turns(self) -> Extent:
        """The blocks of one task."""
        return ceil_div(self.items * self.blocks, self.parts)

    @property
    def tasks(self) -> Extent:
        return self.results * self.channel_tiles * self.parts
