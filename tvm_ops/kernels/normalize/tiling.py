"""How a pass over contiguous memory is cut into rows, blocks and tasks."""

from dataclasses import dataclass

from tvm_ops.problem.sizes import ceil_div

BLOCK_ROWS = 4  # added up in registers, between two visits to a task's sums


@dataclass(frozen=True)
class Rows:
    """Memory as `planes` runs of `length` elements, each read in rows of `width` and shared among tasks.

    The width is whole vectors, chosen so that a column of a plane always holds the same channel. One
    kernel then serves either layout and any channel count with full vectors.
    """

    planes: int
    length: int
    width: int
    lanes: int
    wanted_parts: int

    @property
    def block(self) -> int:
        return BLOCK_ROWS * self.width

    @property
    def turns(self) -> int:
        """The blocks of one task."""
        return ceil_div(ceil_div(self.length, self.block), self.wanted_parts)

    @property
    def parts(self) -> int:
        """The tasks of one plane."""
        return ceil_div(self.length, self.turns * self.block)
