"""How a memory-bound operator cuts its result into tasks and vectors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm_ops.kernels.tiled.windows import Window
from tvm_ops.problem.base import Operand
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, round_up, usual

C, D, H, W = range(4)
SPATIAL = (D, H, W)
MAX_PHASES = 4  # the longest stride whose phases are computed apart and then interleaved
Extents = tuple[Extent, ...]  # along C, D, H and W


def in_one_row(operand: Operand) -> Operand:
    """The same memory, with all positions along W."""
    return replace(operand, shape=(*operand.shape[:2], 1, 1, math.prod(operand.shape[2:])))


@dataclass(frozen=True)
class Tiling:
    """One task computes one `tile` of a result whose extents are `whole`, for each item of the batch.

    Vectors run along whichever of C and W is contiguous in memory. One vector fills several registers,
    which then share each test for padding and hide each other's latency.
    """

    batch: Extent
    whole: Extents
    tile: Extents
    lane_axis: int
    register: int  # the lanes of one register
    widest: int  # the lanes of the widest vector
    task_order: tuple[int, ...]  # slowest first, after the batch

    @functools.cached_property
    def counts(self) -> Extents:
        pairs = zip(self.whole, self.tile, strict=True)
        return tuple(1 if whole == tile else ceil_div(whole, tile) for whole, tile in pairs)

    @property
    def tasks(self) -> float:
        return math.prod(map(float, (self.batch, *self.counts)))

    def width(self, extent: Extent, period: int = 1) -> int:
        """The lanes of the vectors that cover a row with least waste, counting one register of overhead."""
        if is_open(extent):  # in whole registers, so that it may be any number of them
            return self.register if period == 1 else self.width(max(usual(extent), self.register + 1), period)
        if extent <= self.register:
            return round_up(extent, period) if period <= self.register else extent
        step = math.lcm(period, self.register) if period > MAX_PHASES else period * self.register
        step = step if step <= self.widest else self.register
        widths = range(self.widest // step * step, 0, -step)
        return min(widths, key=lambda width: ceil_div(extent, width) * (width + self.register))

    def under(self, extents: Extents, windows: Sequence[Window], axes: Sequence[int]) -> Extents:
        """The extents of the source that a tile gathers from along `axes`, in whole registers."""
        spans = [
            windows[axis].span(extent) if axis in axes else extent for axis, extent in enumerate(extents)
        ]
        if self.lane_axis in axes:
            row = round_up(spans[self.lane_axis], self.register)
            spans[self.lane_axis] = round_up(row, self.width(row))
        return tuple(spans)
