"""Blocks and register tiles of the direct algorithms."""

import math
from dataclasses import dataclass
from typing import Literal

from tvm_ops.kernels.conv.geometry import Geometry, Sweep, geometry_of
from tvm_ops.kernels.conv.word import Word, word_of
from tvm_ops.machine.table import Machine, lanes_for
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div, round_up

# What the lanes of a vector hold: target channels of one group, neighbouring cells of a row, or target
# channels of neighbouring groups.
Across = Literal["filters", "width", "groups"]
BLOCK_KNOBS = ("block_n", "block_d", "block_h", "block_w")


@dataclass(frozen=True)
class Window:
    """The source cells that a block of positions reads on one axis.

    They are staged as they lie, unless a large dilation or stride makes a copy for each tap smaller.
    Where vectors of `lanes` positions step over cells, each residue of the stride gets a run of its own.
    """

    sweep: Sweep
    positions: int
    may_unfold: bool
    lanes: int = 1

    @property
    def residue_cells(self) -> int:
        """The length of those runs, or zero."""
        step = self.sweep.step
        return (
            round_up(ceil_div(self.sweep.span(self.positions), step), self.lanes)
            if min(step, self.lanes) > 1
            else 0
        )

    @property
    def unfolded(self) -> bool:
        sweep = self.sweep
        return (
            self.may_unfold and sweep.phases == 1 and sweep.taps * self.positions < sweep.span(self.positions)
        )

    @property
    def cells(self) -> int:
        if self.residue_cells:
            return self.residue_cells * min(self.sweep.step, self.sweep.axis.reach)
        return self.sweep.taps * self.positions if self.unfolded else self.sweep.span(self.positions)


class Blocking:
    """What the direct contractions share: a block of positions, and what a vector's lanes hold."""

    def __init__(self, problem: Conv, machine: Machine, across: Across, knobs: Knobs) -> None:
        self.problem, self.across = problem, across
        self.geometry: Geometry = geometry_of(problem, bool(knobs.get("swapped")))
        geometry = self.geometry
        self.item_bytes = ITEM_BYTES[problem.sum_dtype]
        self.vector = machine.lanes(self.item_bytes)
        grouped = across == "groups"
        self.word = (
            Word(1, problem.sum_dtype) if grouped else word_of(problem, machine, bool(knobs.get("paired")))
        )
        self.words = ceil_div(geometry.source_channels, self.word.size)
        self.prefetched = bool(knobs["prefetched"])
        self.groups = 1 if across == "groups" else geometry.groups
        self.filters = geometry.target_channels * geometry.groups // self.groups
        along = geometry.sweeps[3].positions if across == "width" else self.filters
        self.lanes = lanes_for(along, self.vector)
        self.width_lanes, self.filter_lanes = (self.lanes, 1) if across == "width" else (1, self.lanes)
        self.rows = knobs["rows"]
        self.columns = min(knobs["columns"], ceil_div(self.filters, self.filter_lanes))
        self.tile_filters = self.columns * self.filter_lanes
        self.filter_tiles = ceil_div(self.filters, self.tile_filters)
        self.chunk_tiles = min(knobs["chunk"], self.filter_tiles)
        self.chunks = ceil_div(self.filter_tiles, self.chunk_tiles)
        self.chunk_filters = self.chunk_tiles * self.tile_filters

        block = [
            min(knobs[name], sweep.positions)
            for name, sweep in zip(BLOCK_KNOBS, geometry.sweeps, strict=True)
        ]
        self.block = (*block[:3], round_up(block[3], self.width_lanes))
        self.blocks = tuple(
            ceil_div(s.positions, b) for s, b in zip(geometry.sweeps, self.block, strict=True)
        )
        # A unit is a position, or a vector of them.
        self.unit_block = (*self.block[:3], self.block[3] // self.width_lanes)
        self.units = math.prod(self.unit_block)
        self.windows = (
            *(
                Window(sweep, size, True)
                for sweep, size in zip(geometry.sweeps[:3], self.block, strict=False)
            ),
            Window(geometry.sweeps[3], self.block[3], False, self.width_lanes),
        )


class DirectTiling(Blocking):
    """A task is one block of positions times one chunk of a group's filters. Its register tile is
    `rows` units by `columns` filters, or vectors of filters."""

    def __init__(
        self, problem: Conv, machine: Machine, across: Across, knobs: Knobs, literal: bool = False
    ) -> None:
        super().__init__(problem, machine, across, knobs)
        geometry = self.geometry
        self.literal = literal
        self.rows = min(self.rows, self.units)
        self.padded = any(sweep.padded for sweep in geometry.sweeps)
        self.staged = bool(knobs.get("staged", 1)) or not can_skip_staging(problem, across)
        self.planar_patch = across == "width" or (across == "filters" and geometry.source.planar)
        self.filters_inner = bool(knobs.get("filters_inner", 0))
        self.streamed = bool(knobs.get("streamed", 0))
        self.unrolled = knobs["unrolled"]
        self.tasks = (*self.blocks, self.groups, self.chunks)
        n, d, h, self.row_cells = (
            size * s.phases for size, s in zip(self.block, geometry.sweeps, strict=True)
        )
        self.target_box = (n, self.chunk_filters, d, h, self.row_cells)
        # Where the lanes are not contiguous in the target, results pass through a buffer and are turned.
        if across == "width":
            self.turned = not geometry.target.planar or geometry.sweeps[3].phases > 1
        else:
            self.turned = geometry.target.planar
        self.turn_lanes = lanes_for(self.row_cells, self.vector)


def can_skip_staging(problem: Conv, across: Across) -> bool:
    """Whether the register tile can read the source where it lies."""
    unpadded = not any(sweep.padded for sweep in geometry_of(problem).sweeps)
    return across == "filters" and unpadded and problem.inputs[0].dtype == problem.sum_dtype
