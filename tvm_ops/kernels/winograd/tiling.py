"""Blocks and register tiles of Winograd's algorithm."""

import math
from dataclasses import replace
from typing import Any

from tvm_ops.kernels.algorithm import DERIVED
from tvm_ops.kernels.conv.geometry import Geometry, geometry_of
from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.stages.word import Word
from tvm_ops.kernels.winograd.transforms import Transform, transform_of
from tvm_ops.machine.table import LINE_BYTES, Machine, lanes_for
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import Extent, capped, ceil_div, divides, is_open, larger, round_up, smaller, usual

TILE_KNOBS = ("tile_d", "tile_h", "tile_w")
# Values of `prefetched`: only the cells that the next tile adds, and with those the lines that a transform is
# about to store. On Zen 5 each further prefetch costs two cycles, which is more than it saves once a cell has
# several lines of channels. Intel's cores would wait for the lines of scattered stores one at a time.
NEXT_TILE, NEXT_TILE_AND_STORES = 2, 3
MOST_BLOCK_TILES = 32  # where the kernel derives them
_MOST_BLOCK_BYTES = 8 << 20
_LEAST_TASK_FILTERS = 64
_LEAST_BLOCK_TILES = 16  # with fewer, a core waits for weights that come from memory
_FEW_ROUNDS = 4  # of a task on each thread. With no more, a last round that is not full shows.


def for_scattered_stores(machine: Machine) -> Machine:
    """Each of a tile's stores would wait for its line, even from L3. So a result is streamed once it outgrows
    L2, where a vector is a whole line."""
    is_whole = machine.vector_bytes == LINE_BYTES
    return replace(machine, last_level_bytes=machine.l2_bytes) if is_whole else machine


def transforms_of(geometry: Geometry, knobs: Knobs, whole: bool) -> list[Transform]:
    sweeps, even = geometry.sweeps[1:], bool(knobs["even"])
    found = [
        transform_of(sweep, knobs[name], even, whole) or transform_of(sweep, knobs[name], whole=whole)
        for sweep, name in zip(sweeps, TILE_KNOBS, strict=True)
    ]
    return [transform for transform in found if transform]


class TileBlocks:
    """Tiles are numbered through the whole batch, so a block of them need not be a box and none is wasted.
    Only where moments are gathered does each of the `items` have blocks of its own.

    They come in runs along W, which an NCDHW tensor needs in order to be read and written in whole lines.
    """

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs, phased: bool) -> None:
        self.problem, self.machine, self.phased = problem, machine, phased
        self.geometry = geometry_of(problem, phased=phased)
        self.item_bytes = ITEM_BYTES[problem.sum_dtype]
        self.vector = machine.lanes(self.item_bytes)
        self.transforms = transforms_of(self.geometry, knobs, problem.sum_dtype == "int32")
        # Transformed integers outgrow a byte.
        self.word = Word(2, "int16") if problem.sum_dtype == "int32" else Word(1, problem.sum_dtype)
        self.words = ceil_div(self.geometry.source_channels, self.word.size)
        self.prefetched = bool(knobs["prefetched"])
        self.fetches_blocks = self.prefetched and knobs["prefetched"] < NEXT_TILE
        self.claims_lines = knobs["prefetched"] != NEXT_TILE
        depth, height, width = self.transforms
        planar = self.geometry.x.planar or self.geometry.y.planar
        self.run_spread = width.spread if planar else 1
        self.run = capped(knobs["run"] * self.run_spread, width.tiles) if planar else 1
        self.items = problem.batch if problem.epilogue.has_moments else 1
        batch = () if problem.epilogue.has_moments else (problem.batch,)
        self.run_grid = (*batch, depth.tiles, height.tiles, ceil_div(width.tiles, self.run))
        self.all_runs = math.prod(self.run_grid)
        self.points = tuple(transform.points for transform in self.transforms)
        self.folds = tuple(transform.folds for transform in self.transforms)

        self.filters = self.geometry.target_channels
        self.lanes = lanes_for(usual(self.filters), self.vector)
        self.columns = capped(knobs["columns"], ceil_div(self.filters, self.lanes))
        self.tile_filters = self.columns * self.lanes
        self.filter_tiles = ceil_div(self.filters, self.tile_filters)

    def _cut(self, tiles: Extent) -> None:
        """Into blocks of about that many."""
        width = self.transforms[2]
        self.runs = tiles if is_open(tiles) else capped(max(1, tiles // self.run), self.all_runs)
        self.blocks = ceil_div(self.all_runs, self.runs)
        self.block_tiles = self.runs * self.run
        # At an open size, the slots that a block leaves unfilled are skipped: those past the end of a row
        # if it is one run, and else those past the last run.
        self.ends_with_row = self.runs == 1 and self.run > 1 and is_open(width.tiles) and width.spread == 1

    def filled_share(self, step: int) -> float:
        """Of the slots, those that are not skipped, if that goes by so many at a time."""
        if not is_open(self.all_runs):
            return 1.0
        if self.ends_with_row:
            tiles, blocks = self.transforms[2].tiles, self.run_grid[-1]
        else:
            tiles, blocks = self.all_runs * self.run, self.blocks
        return min(1.0, (float(tiles) + (step - 1) / 2) / (float(blocks) * self.block_tiles))

    def run_extents(self, source: bool) -> list[int]:
        """The (d, h, w) cells under a run, in the source or in the target."""
        d, h, w = (t.b.shape[1] if source else t.outputs for t in self.transforms)
        return [d, h, self.within_run(self.run - 1, w - 1, source) + 1]

    def within_run(self, tile: Any, cell: Any, source: bool) -> Any:
        """How far a tile's cell lies along W from the start of its run."""
        width = self.transforms[2]
        step = width.advance if source else width.outputs
        return (tile // self.run_spread * step + cell) * width.spread + tile % self.run_spread

    def line(self, channels: Extent) -> tuple[int, int]:
        """Channels that a transform takes at once, a cache line if that wastes no vector, and their lanes."""
        lanes = lanes_for(usual(channels), self.vector)
        vectors = range(1, max(1, LINE_BYTES // (lanes * self.item_bytes)) + 1)
        fitting = (
            count
            for count in vectors
            if divides(count, len(vectors)) and divides(count, ceil_div(channels, lanes))
        )
        return max(fitting) * lanes, lanes


class WinogradTiling(TileBlocks):
    """A task transforms one block of tiles, then makes `passes` passes over it, each for `pass_tiles`
    register tiles of filters: their products and output transforms.

    Where `row_tiles` is DERIVED, so is `pass_tiles`, and `filter_tasks` is the threads to keep busy.
    A register tile's rows are skipped `row_step` at a time where the block has no tile for them.
    """

    may_halve_rows = True
    row_tile_weights = (32 * 32, 128 * 128)  # of a point, that earn a second row tile and each further one

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs, phased: bool) -> None:
        super().__init__(problem, machine, knobs, phased)
        self.is_derived = knobs["row_tiles"] == DERIVED
        rows, pass_tiles = knobs["rows"], capped(knobs["pass_tiles"], self.filter_tiles)
        tiles = rows * knobs["row_tiles"]
        # A deep layer has so few tiles that half a register tile counts.
        is_halved = self.may_halve_rows and self.is_derived and is_open(self.words) and rows % 2 == 0
        step = rows // 2 if is_halved else rows
        if self.is_derived:
            tiles, pass_tiles = self._derived_counts(rows, step, knobs["filter_tasks"])
        self._cut(tiles)
        self.rows, self.row_step = capped(rows, self.block_tiles), capped(step, self.block_tiles)
        self.row_tiles, self.pass_tiles = ceil_div(self.block_tiles, self.rows), pass_tiles
        self.pass_filters = self.pass_tiles * self.tile_filters
        self.all_passes = ceil_div(self.filter_tiles, self.pass_tiles)
        self.passes = 1 if self.is_derived else ceil_div(self.all_passes, knobs["filter_tasks"])
        self.chunks = ceil_div(self.all_passes, self.passes)
        # A single pass is done with a point's source once it has its products, which then take its place.
        self.overlaid = self.passes == 1
        self.grid = {
            "group": self.geometry.groups,
            "chunk": self.chunks,
            "item": self.items,
            "block": self.blocks,
        }
        self.streamed = bool(knobs["streamed"])

    def _derived_counts(self, rows: int, step: int, threads: int) -> tuple[Extent, Extent]:
        """A block's tiles, in whole steps, and the register tiles of filters that a task takes in one pass.

        A kernel with open channels works them out in each call. Any other has those of its typical size.
        """
        known = (lambda extent: extent) if is_open(self.words) else usual
        steps, items = (
            ceil_div(known(self.all_runs * self.run), step),
            known(self.items) * self.geometry.groups,
        )
        # A block reads all its weights once, so the more they are, the larger it must be.
        weights, (second, further) = self.words * self.filters, self.row_tile_weights
        row_tiles = smaller(smaller(1 + weights // second, 2 + weights // further), MOST_BLOCK_TILES // rows)
        held = larger(self.words * math.prod(self.folds), self.filters) * math.prod(self.points) * step
        most = smaller(row_tiles * (rows // step), _MOST_BLOCK_BYTES // (held * self.item_bytes))
        # Tasks that share a block each transform it, which only many filters make up for.
        sharers = ceil_div(self.filters, _LEAST_TASK_FILTERS)
        most = larger(smaller(most, ceil_div(steps * items * sharers, 2 * threads)), rows // step)
        # So further blocks are the better way to fill a last round, while they stay large enough.
        blocks, turn = ceil_div(steps, most), larger(threads // items, 1)
        blocks = larger(blocks, smaller(round_up(blocks, turn), steps * step // _LEAST_BLOCK_TILES))
        block = ceil_div(steps, blocks)
        blocks = ceil_div(steps, block) * items
        is_uneven = smaller(blocks % threads, smaller(_FEW_ROUNDS * threads // blocks, 1))
        chunks = larger(ceil_div(threads, blocks), smaller(1 + is_uneven, sharers))
        return block * step, ceil_div(self.filter_tiles, chunks)


class WinogradGradientTiling(TileBlocks):
    """The product sums over a block's tiles, in a register tile of `rows` channels."""

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs, phased: bool) -> None:
        super().__init__(problem, machine, knobs, phased)
        self._cut(knobs["block_tiles"])
        geometry = self.geometry
        channels = capped(knobs["channels"], geometry.channels)
        self.rows = min(knobs["rows"], channels)
        self.row_tiles = ceil_div(channels, self.rows)
        self.chunk_tiles = capped(knobs["chunk"], self.filter_tiles)
        self.split = Split(
            self.blocks, knobs["parts"], geometry.groups, geometry.channels, channels,
            self.filters, self.chunk_tiles * self.tile_filters, self.lanes,
        )  # fmt: skip
