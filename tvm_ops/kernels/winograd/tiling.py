"""Blocks and register tiles of Winograd's algorithm."""

import math
from typing import Any

from tvm_ops.kernels.conv.geometry import Geometry, geometry_of
from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.stages.word import Word
from tvm_ops.kernels.winograd.transforms import Transform, transform_of
from tvm_ops.machine.table import LINE_BYTES, Machine, lanes_for
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import capped, ceil_div, is_open

TILE_KNOBS = ("tile_d", "tile_h", "tile_w")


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

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs, phased: bool, block_tiles: int) -> None:
        self.problem, self.machine, self.phased = problem, machine, phased
        self.geometry = geometry_of(problem, phased=phased)
        self.item_bytes = ITEM_BYTES[problem.sum_dtype]
        self.vector = machine.lanes(self.item_bytes)
        self.transforms = transforms_of(self.geometry, knobs, problem.sum_dtype == "int32")
        # Transformed integers outgrow a byte.
        self.word = Word(2, "int16") if problem.sum_dtype == "int32" else Word(1, problem.sum_dtype)
        self.words = ceil_div(self.geometry.source_channels, self.word.size)
        self.prefetched = bool(knobs["prefetched"])
        depth, height, width = self.transforms
        planar = self.geometry.x.planar or self.geometry.y.planar
        self.run_spread = width.spread if planar else 1
        self.run = capped(knobs["run"] * self.run_spread, width.tiles) if planar else 1
        self.items = problem.batch if problem.epilogue.has_moments else 1
        batch = () if problem.epilogue.has_moments else (problem.batch,)
        self.run_grid = (*batch, depth.tiles, height.tiles, ceil_div(width.tiles, self.run))
        self.all_runs = all_runs = math.prod(self.run_grid)
        self.runs = capped(max(1, block_tiles // self.run), all_runs)
        self.blocks = ceil_div(all_runs, self.runs)
        self.block_tiles = self.runs * self.run
        # At an open size, the slots that a block leaves unfilled are skipped: those past the end of a row
        # if it is one run, and else those past the last run.
        self.ends_with_row = self.runs == 1 and self.run > 1 and is_open(width.tiles) and width.spread == 1
        self.points = tuple(transform.points for transform in self.transforms)
        self.folds = tuple(transform.folds for transform in self.transforms)

        self.filters = self.geometry.target_channels
        self.lanes = lanes_for(self.filters, self.vector)
        self.columns = min(knobs["columns"], ceil_div(self.filters, self.lanes))
        self.tile_filters = self.columns * self.lanes
        self.filter_tiles = ceil_div(self.filters, self.tile_filters)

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

    def line(self, channels: int) -> tuple[int, int]:
        """Channels that a transform takes at once, a cache line if that wastes no vector, and their lanes."""
        lanes = lanes_for(channels, self.vector)
        vectors = math.gcd(ceil_div(channels, lanes), max(1, LINE_BYTES // (lanes * self.item_bytes)))
        return vectors * lanes, lanes


class WinogradTiling(TileBlocks):
    """A task transforms one block of tiles, then makes `passes` passes over it, each for `pass_tiles`
    register tiles of filters: their products and output transforms."""

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs, phased: bool) -> None:
        super().__init__(problem, machine, knobs, phased, knobs["rows"] * knobs["row_tiles"])
        self.rows = min(knobs["rows"], self.block_tiles)
        self.row_tiles = ceil_div(self.block_tiles, self.rows)
        self.pass_tiles = min(knobs["pass_tiles"], self.filter_tiles)
        self.pass_filters = self.pass_tiles * self.tile_filters
        self.all_passes = ceil_div(self.filter_tiles, self.pass_tiles)
        self.passes = ceil_div(self.all_passes, knobs["filter_tasks"])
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


class WinogradGradientTiling(TileBlocks):
    """The product sums over a block's tiles, in a register tile of `rows` channels."""

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs, phased: bool) -> None:
        super().__init__(problem, machine, knobs, phased, knobs["block_tiles"])
        geometry = self.geometry
        channels = min(knobs["channels"], geometry.channels)
        self.rows = min(knobs["rows"], channels)
        self.row_tiles = ceil_div(channels, self.rows)
        self.chunk_tiles = min(knobs["chunk"], self.filter_tiles)
        self.split = Split(
            self.blocks, knobs["parts"], geometry.groups, geometry.channels, channels,
            self.filters, self.chunk_tiles * self.tile_filters, self.lanes,
        )  # fmt: skip
