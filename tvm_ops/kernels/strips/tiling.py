"""Strips, and the blocks of them that make a task."""

import math

from tvm_ops.kernels.algorithm import DERIVED
from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import Machine, lanes_for
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import Extent, capped, ceil_div, divides, evened, larger, smaller, surely, usual

_MOST_BANDS, _LEAST_STRIPS, _RUN_BYTES = 8, 2, 16 << 10  # of a task that the kernel sizes
_MOST_PLANE_PRODUCTS = 64  # that are unrolled for a single line


class Strips:
    """A strip is `positions` neighbours along W, in one vector of channels. It reads `cells` of a source row.

    A group of several channels takes as many `turns`. In turn t each lane multiplies its own source channel
    for the target channel whose place in the group is t further on, so the source is never shuffled.
    """

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs) -> None:
        self.problem, self.machine = problem, machine
        self.geometry = geometry = geometry_of(problem)
        self.batch, self.depth, self.height, self.width = geometry.sweeps
        self.word, self.item_bytes = Word(1, problem.sum_dtype), ITEM_BYTES[problem.sum_dtype]
        self.product = Word(2, "int16") if problem.sum_dtype == "int32" else self.word
        self.turns, self.channels = geometry.filters, problem.filters
        self.lanes = lanes_for(usual(self.channels), machine.lanes(self.item_bytes))
        self.vectors = ceil_div(self.channels, self.lanes)
        self.positions = capped(knobs["positions"], self.width.positions)
        self.cells = self.width.span(self.positions)
        self.row_strips = ceil_div(self.width.positions, self.positions)
        self.prefetched = bool(knobs["prefetched"])
        # A last vector that steps back over the one before needs no masked load. Groups keep those, since
        # their many sums leave no register for a mask.
        self.steps_back = self.turns == 1 and surely(self.lanes, self.channels)


class GatherStrips(Strips):
    """A register tile is one strip in each of several `lines`, which share their source rows.

    A task takes `bands` of those lines by `strips`, in one plane. The next takes the next plane, and so finds
    most of its source in the cache.
    """

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs) -> None:
        super().__init__(problem, machine, knobs)
        height = self.height
        self.lines = capped(knobs["lines"], height.target)
        self.source_rows = height.span(self.lines) if self.lines > 1 else height.taps
        products = height.taps * self.width.axis.kernel * self.turns * self.positions
        # Each row of several lines reaches other ones.
        self.unrolls_rows = self.lines > 1 or products <= _MOST_PLANE_PRODUCTS
        self.bands, self.strips = self._task(knobs)
        self.targets = self.positions * self.width.phases
        self.streamed = bool(knobs["streamed"])
        self.grid = {
            "item": problem.batch,
            "block_h": ceil_div(height.target, self.bands * self.lines),
            "block_w": ceil_div(self.row_strips, self.strips),
            "plane": self.depth.target,
        }
        self.tasks = math.prod(self.grid.values())

    def _task(self, knobs: Knobs) -> tuple[Extent, Extent]:
        """Its bands and strips. Derived, they keep the planes that the next task needs in half of L2."""
        all_bands = ceil_div(self.height.target, self.lines)
        if knobs["bands"] != DERIVED:
            return capped(knobs["bands"], all_bands), capped(knobs["strips"], self.row_strips)
        strip_bytes = self.positions * self.width.step * self.channels * self.item_bytes
        strips = evened(larger(_RUN_BYTES // strip_bytes, _LEAST_STRIPS), self.row_strips)
        band_bytes = (self.depth.taps + 1) * self.lines * self.height.step * strips * strip_bytes
        bands = larger(smaller(self.machine.l2_bytes // 2 // band_bytes, _MOST_BANDS), 1)
        return evened(bands, all_bands), strips


class GradientStrips(Strips):
    """A block is one strip in each of `bands` lines. A register tile sums it for some kernel `rows`."""

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs) -> None:
        super().__init__(problem, machine, knobs)
        self.steps_back &= divides(self.lanes, self.channels)  # the sums are collected in whole vectors
        self.bands = capped(knobs["bands"], self.height.target)
        self.rows = self.height.taps if knobs["all_rows"] else 1
        bands = ceil_div(self.height.target, self.bands)
        self.blocks = (problem.batch, bands, self.depth.target, self.row_strips)
        self.split = Split(
            math.prod(self.blocks), knobs["parts"], 1, self.turns, self.turns, self.channels,
            self.vectors * self.lanes, self.lanes,
        )  # fmt: skip
