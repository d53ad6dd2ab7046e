"""Blocks and register tiles of the direct algorithms."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from tvm_ops.kernels.algorithm import DERIVED
from tvm_ops.kernels.conv.geometry import Geometry, Sweep, geometry_of
from tvm_ops.kernels.conv.instructions import holds_words, word_of
from tvm_ops.kernels.conv.sharing import LINE_CHANNELS
from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import Machine, lanes_for
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import (
    Extent,
    capped,
    ceil_div,
    divides,
    evened,
    is_open,
    larger,
    round_up,
    smaller,
    surely,
    usual,
)
from tvm_ops.problem.strides import Strided

# What the lanes of a vector hold: target channels of one group, neighbouring cells of a row, or target
# channels of neighbouring groups.
Across = Literal["filters", "width", "groups"]
BLOCK_KNOBS = ("block_n", "block_d", "block_h", "block_w")
# Values of `prefetched`: a later block before each register tile or in each step of its sum, or in each step
# the next filters' weights.
PER_TILE, PER_STEP, NEXT_PANEL = 1, 2, 3
_MOST_RUNS_PER_STEP = 4  # that are prefetched, of one operand
_MOST_FILTERS_IN_PLACE = 8
_ENOUGH_TASKS, _CHUNK_TILES = 128, (2, 8)  # a derived chunk is at least worth staging for, and stays in L2


@dataclass(frozen=True)
class Footprint:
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

    def source_cell(self, block: Any, cell: Any) -> Any:
        """Where one of the cells lies in the source."""
        sweep, origin = self.sweep, block * self.positions
        if self.unfolded:
            position, tap = origin + cell % self.positions, cell // self.positions
            return position * sweep.step + sweep.first(0) + tap * sweep.spacing
        if run := self.residue_cells:
            cell = cell % run * sweep.step + cell // run
        return origin * sweep.step + sweep.extremes[0] + cell

    def is_under(self, cell: Any, positions: Any) -> Any:
        """Whether that many positions may read one of the cells, if those are not unfolded."""
        sweep = self.sweep
        if run := self.residue_cells:
            return cell % run < positions + (sweep.span(1) - 1) // sweep.step
        return cell < sweep.span(positions)

    def cell(self, position: Any, phase: Any, tap: Any) -> Any:
        """The one that a tap reads."""
        sweep = self.sweep
        if self.unfolded:
            return tap * self.positions + position
        if run := self.residue_cells:
            return tap * sweep.spacing % sweep.step * run + tap * sweep.spacing // sweep.step + position
        return position * sweep.step + sweep.first(phase) + tap * sweep.spacing - sweep.extremes[0]


class Blocking:
    """What the direct contractions share: a block of positions, and what a vector's lanes hold."""

    def __init__(self, problem: Conv, machine: Machine, across: Across, knobs: Knobs) -> None:
        self.problem, self.machine, self.across = problem, machine, across
        self.geometry: Geometry = geometry_of(problem, bool(knobs.get("swapped")))
        geometry = self.geometry
        self.item_bytes = ITEM_BYTES[problem.sum_dtype]
        self.vector = machine.lanes(self.item_bytes)
        grouped = across == "groups"
        self.word = (
            Word(1, problem.sum_dtype) if grouped else word_of(problem, machine, bool(knobs.get("paired")))
        )
        self.words = ceil_div(geometry.source_channels, self.word.size)
        self.prefetched = knobs["prefetched"] in (PER_TILE, PER_STEP)
        self.groups = 1 if across == "groups" else geometry.groups
        self.filters = geometry.target_channels * geometry.groups // self.groups
        along = usual(geometry.sweeps[3].positions if across == "width" else self.filters)
        self.lanes = lanes_for(along, self.vector)
        self.width_lanes, self.filter_lanes = (self.lanes, 1) if across == "width" else (1, self.lanes)
        self.rows = knobs["rows"]
        self.columns = capped(knobs["columns"], ceil_div(self.filters, self.filter_lanes))
        self.tile_filters = self.columns * self.filter_lanes
        self.filter_tiles = ceil_div(self.filters, self.tile_filters)

        block = [
            capped(knobs[name], sweep.positions)
            for name, sweep in zip(BLOCK_KNOBS, geometry.sweeps, strict=True)
        ]
        self.block = (*block[:3], round_up(block[3], self.width_lanes))
        along_w = geometry.sweeps[2].positions == 1
        # A weight gradient sums over positions, so its word holds those of two neighbouring blocks.
        self.twins = self.word.size if problem.contraction == "weights" else 1
        self.twin_axis = 3 if along_w else 2
        self.spans = [
            size * (self.twins if axis == self.twin_axis else 1) for axis, size in enumerate(self.block)
        ]
        self.blocks = tuple(
            ceil_div(s.positions, b) for s, b in zip(geometry.sweeps, self.spans, strict=True)
        )
        self.chunk_tiles = self._chunk_tiles(knobs["chunk"])
        self.chunks = ceil_div(self.filter_tiles, self.chunk_tiles)
        self.chunk_filters = self.chunk_tiles * self.tile_filters
        # Of the blocks' positions, those that exist. The others move no memory.
        self.filled_share = math.prod(
            min(1.0, float(s.positions) / (float(count) * min(span, float(s.positions))))
            for s, count, span in zip(geometry.sweeps, self.blocks, self.spans, strict=True)
        )
        # A unit is a position, or a vector of them.
        self.unit_block = (*self.block[:3], self.block[3] // self.width_lanes)
        self.units = math.prod(self.unit_block)
        self.footprints = (
            *(
                Footprint(sweep, size, True)
                for sweep, size in zip(geometry.sweeps[:3], self.block, strict=False)
            ),
            Footprint(geometry.sweeps[3], self.block[3], False, self.width_lanes),
        )
        # The distance of a step's prefetch: one block along H, where the next is as long as this one.
        self.prefetch_distance = (0, 0, 0, 2 * self.spans[3]) if along_w else (0, 0, self.spans[2], 0)
        self._per_step = knobs["prefetched"] == PER_STEP and across == "filters"

    def _chunk_tiles(self, knob: int) -> Extent:
        if knob != DERIVED:
            return capped(knob, self.filter_tiles)
        if self.problem.contraction == "weights":
            return 1 if self.columns > 2 else 2
        blocks, (least, most) = math.prod(self.blocks), _CHUNK_TILES
        tiles = self.filter_tiles * (blocks if is_open(self.filters) else usual(blocks))
        return evened(larger(least, smaller(tiles // _ENOUGH_TASKS, most)), self.filter_tiles)

    def _may_prefetch_per_step(self, volume: Strided) -> bool:
        return self._per_step and not volume.planar and surely(volume.shape[1], volume.block)


class DirectTiling(Blocking):
    """A task is one block of positions times one chunk of a group's filters. Its register tile is
    `rows` units by `columns` filters, or vectors of filters."""

    def __init__(self, problem: Conv, machine: Machine, across: Across, knobs: Knobs) -> None:
        super().__init__(problem, machine, across, knobs)
        geometry = self.geometry
        self.rows = min(self.rows, self.units)
        self.tile_width = self.rows * self.width_lanes
        self.padded = any(sweep.padded for sweep in geometry.sweeps)
        self.staged = bool(knobs.get("staged", 1)) or not can_skip_staging(problem, across, self.word)
        self.planar_patch = across == "width" or (across == "filters" and geometry.source.planar)
        self.filters_inner = bool(knobs.get("filters_inner", 0))
        self.streamed = bool(knobs.get("streamed", 0))
        self.unrolled = knobs["unrolled"]
        # An open size ends anywhere in a block. On these axes a register tile past its end is seen to be so.
        self.skipping = [
            is_open(sweep.positions)
            and (math.prod(self.unit_block[axis:]) % self.rows == 0 or math.prod(self.unit_block[:axis]) == 1)
            for axis, sweep in enumerate(geometry.sweeps)
        ]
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
        width, parts = geometry.sweeps[3], problem.prologue.parts
        # A register tile's source must be one run of memory under each row of taps.
        self.source_per_step = (
            self._may_prefetch_per_step(geometry.source)
            and self.groups == 1
            and self.unit_block[3] % self.rows == 0
            and width.taps >= width.step
            and not any(max(part.upsampling) > 1 for part in parts)
        )
        if across == "width" and not self.staged:
            self.source_per_step = self.prefetched
        self.fetches_weights = knobs["prefetched"] == NEXT_PANEL
        self.fetches_residual = self._may_prefetch_per_step(geometry.target)
        # Where each filter's channels are contiguous, packing transposes so many of them at a time.
        is_matrix = geometry.channel_digits == ((geometry.channels, 1),) and across == "filters"
        is_matrix = is_matrix and not geometry.transposed and self.word.size == 1
        is_whole = divides(self.lanes, self.filters) and divides(LINE_CHANNELS, self.words)
        self.packed_words = LINE_CHANNELS if is_matrix and is_whole else 1
        self.source_per_tile = self.prefetched and not self.source_per_step and not is_open(self.words)


def can_skip_staging(problem: Conv, across: Across, word: Word) -> bool:
    """Whether the register tile can read the source where it lies."""
    geometry = geometry_of(problem)
    unpadded = not any(sweep.padded for sweep in geometry.sweeps)
    as_stored = problem.source.dtype == problem.sum_dtype or (
        holds_words(problem, word) and word.size * ITEM_BYTES[problem.source.dtype] == 4
    )
    # Planes may all fall in the same sets of the cache, so a row is read in place only by one register tile.
    in_rows = (
        across == "width" and geometry.source.planar and geometry.sweeps[3].axis.stride == word.size == 1
    )
    in_rows = in_rows and surely(geometry.target_channels, _MOST_FILTERS_IN_PLACE)
    return (across == "filters" or in_rows) and unpadded and as_stored and not problem.prologue.parts


class GradientTiling(Blocking):
    """The weights contraction. A register tile's rows are (tap, channel) pairs."""

    def __init__(self, problem: Conv, machine: Machine, across: Across, knobs: Knobs) -> None:
        super().__init__(problem, machine, across, knobs)
        geometry = self.geometry
        self.planar_patch = across == "width" or (across == "filters" and geometry.x.planar)
        in_place = not knobs["staged"] and problem.x_dtype == problem.y_dtype == problem.sum_dtype
        # Masked loads would take registers from the sums.
        whole = divides(self.tile_filters, self.filters) and divides(self.width_lanes, geometry.axes[3].out)
        self.staged_grad = not in_place or not whole or geometry.y.planar != (across == "width")
        self.staged = not in_place or across != "filters" or any(sweep.padded for sweep in geometry.sweeps)
        channels = capped(knobs["channels"], geometry.channels)
        parts = knobs["parts"]
        if knobs["chunk"] == DERIVED:  # the knob then counts all tasks, of which a wide layer has enough
            parts = ceil_div(parts, ceil_div(geometry.channels, channels) * self.chunks)
        self.split = Split(
            math.prod(self.blocks), parts, self.groups, geometry.channels, channels,
            self.filters, self.chunk_filters, self.filter_lanes,
        )  # fmt: skip
        self.pairs = math.prod(geometry.kernel) * channels
        self.rows = min(self.rows, self.pairs)
        self.row_tiles = ceil_div(self.pairs, self.rows)
        # The rows of x under a row of positions, less those that it shares with the one before
        self.new_rows = (geometry.kernel[0], min(geometry.kernel[1], geometry.axes[2].stride))
        few = math.prod(self.new_rows) <= _MOST_RUNS_PER_STEP * self.chunk_tiles * self.row_tiles
        self.source_per_step, self.grad_per_step = (
            self._may_prefetch_per_step(geometry.x) and few,
            self._may_prefetch_per_step(geometry.y),
        )
