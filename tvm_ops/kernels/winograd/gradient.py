"""The weights contraction by Winograd's algorithm."""

import numpy as np
from tvm import te

from tvm_ops.kernels.conv.gradient import GradientCompute, block_number, next_block
from tvm_ops.kernels.direct.gather import Indices, at_most
from tvm_ops.kernels.stages.markers import Expr, over, stage
from tvm_ops.kernels.stages.prefetch import after
from tvm_ops.kernels.winograd.domain import prefetch_runs, transformed
from tvm_ops.kernels.winograd.separable import separable, tile_stage
from tvm_ops.kernels.winograd.tiling import WinogradGradientTiling


class WinogradGradientCompute(GradientCompute):
    """Transforms x with B and y with A's transpose, sums their products over tiles, and applies G's once."""

    def __init__(self, tiling: WinogradGradientTiling) -> None:
        super().__init__(tiling.problem, tiling.geometry, tiling.split, reports=True)
        self.tiling, split = tiling, tiling.split
        lead = (*split.tasks, split.rounds, split.round_blocks)

        def first_channel(at: Indices) -> Indices:
            return block_number(split, at), at[1] * split.channels + at[2] * split.chunk_channels

        def first_filter(at: Indices) -> Indices:
            return block_number(split, at), at[1] * split.filters + at[3] * split.chunk_filters

        self.source = transformed("source", tiling, self.x, True, lead, split.chunk_channels, first_channel)
        self.grad = transformed("grad", tiling, self.y, False, lead, split.chunk_filters, first_filter)
        self.fetches = []
        if tiling.prefetched:
            slots = self.source.passes.extents
            self.fetches = [
                prefetch_runs(
                    tiling,
                    self.x,
                    True,
                    lead,
                    slots,
                    split.chunk_channels,
                    lambda at: first_channel(next_block(at)),
                ),
                prefetch_runs(
                    tiling,
                    self.y,
                    False,
                    lead,
                    slots,
                    split.chunk_filters,
                    lambda at: first_filter(next_block(at)),
                ),
            ]
        inner = (
            *self.source.passes.extents,
            tiling.chunk_tiles,
            tiling.row_tiles,
            tiling.rows,
            tiling.columns,
            tiling.lanes,
        )
        sums = stage("sums", (*lead, *inner), self._product, whole=3)
        block = over(split.round_blocks, "block")
        self.total = stage(
            "total", (*lead[:5], *inner), lambda *i: te.sum(sums[(*i[:5], block, *i[5:])], block), whole=8
        )

        tiles = (*lead[:5], split.chunk_filters // tiling.lanes, split.chunk_channels)
        matrices = [np.transpose(transform.g) for transform in tiling.transforms]
        self.weights = separable(
            "weights", matrices, (0, 1, 2), self._point, tiles, tiling.lanes, tiling.lanes
        )
        taps = tile_stage("taps", tiles, self.weights.extents, tiling.lanes, self.weights.read)
        self.collect(lambda lead, vector, channel, at, lane: taps[(*lead, vector, channel, *at, lane)])

    def _product(self, *indices: Expr) -> Expr:
        tiling, lead, rows, (filter_tile, row_tile, row, column, lane) = (
            self.tiling,
            indices[:6],
            indices[6:9],
            indices[9:],
        )
        tile = over(tiling.block_tiles, "tile")
        channel = at_most(
            row_tile * tiling.rows + row, self.split.chunk_channels - 1, tiling.row_tiles * tiling.rows - 1
        )
        filter_ = (filter_tile * tiling.columns + column) * tiling.lanes + lane
        points = [row // count for row, count in zip(rows, tiling.folds, strict=True)]
        product = self.source.read(lead, rows, tile, channel) * self.grad.read(lead, points, tile, filter_)
        return te.sum(after(self.fetches, indices[:9], product), tile)

    def _point(self, tile: Indices, rows: Indices, lane: Expr) -> Expr:
        tiling, (vector, channel) = self.tiling, tile[5:]
        at = (
            vector // tiling.columns,
            channel // tiling.rows,
            channel % tiling.rows,
            vector % tiling.columns,
        )
        return self.total[(*tile[:5], *rows, *at, lane)]
