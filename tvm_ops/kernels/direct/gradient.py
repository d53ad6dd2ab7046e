"""The weights contraction by its definition."""

from tvm import te

from tvm_ops.kernels.conv.gradient import GradientCompute, block_number, next_block
from tvm_ops.kernels.conv.split import GradientTiling
from tvm_ops.kernels.direct.gather import Indices, Patch, at_most
from tvm_ops.kernels.stages.markers import Expr, all_of, only_if, over, stage
from tvm_ops.kernels.stages.prefetch import after, prefetches
from tvm_ops.kernels.stages.staging import Box, staged
from tvm_ops.kernels.stages.views import flatten, unflatten


class DirectGradientCompute(GradientCompute):
    """Stages are indexed (task..., round, block, filter tile, row tile, row, column, lane)."""

    def __init__(self, tiling: GradientTiling) -> None:
        # Zeros stand in for padding and for the rest of a last block, and must not meet a non-finite value.
        super().__init__(tiling.problem, tiling.geometry, tiling.split, reports=not tiling.literal)
        self.tiling, split, kernel = tiling, tiling.split, self.geometry.kernel
        self.pair_extents = (
            (split.chunk_channels, *kernel) if tiling.planar_patch else (*kernel, split.chunk_channels)
        )
        lead = (*split.tasks, split.rounds, split.round_blocks)
        self.patch = Patch(
            tiling,
            self.x,
            lead,
            split.chunk_channels,
            tiling.planar_patch,
            lambda at: (self._block(at), at[1], at[3], at[2] * split.chunk_channels),
        )
        box = Box(
            lead,
            tiling.block[:3],
            tiling.block[3],
            split.chunk_filters,
            tiling.across == "width",
            tiling.vector,
        )
        self.grad = staged("grad", self.y, tiling.word, box, self._locate_grad)

        tiles = (tiling.chunk_tiles, tiling.row_tiles, tiling.rows, tiling.columns, tiling.lanes)
        self.fetches = []
        if tiling.prefetched:
            extents = (tiling.block[0], split.chunk_filters, *tiling.block[1:])
            self.fetches = [
                self.patch.prefetch(tiles[:2], next_block),
                prefetches(
                    "grad_ahead",
                    self.y,
                    lead,
                    tiles[:2],
                    1,
                    extents,
                    lambda at, _, rows: self._locate_grad(next_block(at), rows, 0, 0),
                ),
            ]
        sums = stage("sums", (*lead, *tiles), self._sum, whole=3)
        block = over(split.round_blocks, "block")
        self.total = stage(
            "total", (*lead[:5], *tiles), lambda *i: te.sum(sums[(*i[:5], block, *i[5:])], block), whole=5
        )
        self.collect(self._round_sum)

    def _block(self, lead: Indices) -> list[Expr]:
        return unflatten(block_number(self.split, lead), self.tiling.blocks)

    def _positions(self, lead: Indices, within: Indices) -> list[Expr]:
        return [
            block * size + at
            for block, size, at in zip(self._block(lead), self.tiling.block, within, strict=True)
        ]

    def _locate_grad(self, lead: Indices, rows: Indices, w: Expr, filter_: Expr) -> Indices:
        n, d, h, w = self._positions(lead, (*rows, w))
        return n, lead[1] * self.split.filters + lead[3] * self.split.chunk_filters + filter_, d, h, w

    def _sum(self, *indices: Expr) -> Expr:
        tiling, lead, (tile, row_tile, row, column, lane) = self.tiling, indices[:6], indices[6:]
        units = [over(extent, "position") for extent in tiling.unit_block]
        by_width = tiling.across == "width"
        position = [*units[:3], units[3] * tiling.lanes + lane if by_width else units[3]]
        filter_ = column if by_width else column * tiling.lanes + lane
        pair = at_most(row_tile * tiling.rows + row, tiling.pairs - 1, tiling.row_tiles * tiling.rows - 1)
        parts = unflatten(pair, self.pair_extents)
        channel, taps = (parts[0], (0, *parts[1:])) if tiling.planar_patch else (parts[3], (0, *parts[:3]))

        filter_in_chunk, needed = (
            tile * tiling.tile_filters + filter_,
            [block_number(self.split, lead) < self.split.blocks],
        )
        needed.append(lead[3] * tiling.chunk_filters + tile * tiling.tile_filters < tiling.filters)
        axes, positions = self.geometry.axes, self._positions(lead, position)
        cells = [
            at * a.stride + tap * a.dilation - a.before
            for a, at, tap in zip(axes, positions, taps, strict=True)
        ]
        if tiling.literal:
            needed += [
                test for a, cell in zip(axes, cells, strict=True) for test in (cell >= 0, cell < a.size)
            ]
        if tiling.literal or not (tiling.staged and tiling.staged_grad):
            firsts = self._positions(lead, (*position[:3], units[3] * tiling.width_lanes))
            needed += [
                at < a.out for a, at, size in zip(axes, firsts, tiling.block, strict=True) if a.out % size
            ]

        if tiling.staged:
            x = self.patch.read(lead, position, (0,) * 4, taps, channel, tile, filter_)
        else:
            split = self.split
            channel = at_most(
                lead[2] * split.chunk_channels + channel,
                split.channels - 1,
                split.tasks[2] * split.chunk_channels - 1,
            )
            x = self.x.cell((cells[0], lead[1] * split.channels + channel, *cells[1:]))
        if tiling.staged_grad:
            y = self.grad.read(lead, position[:3], position[3], filter_in_chunk)
        else:
            y = self.y.cell(self._locate_grad(lead, position[:3], position[3], filter_in_chunk))
        return te.sum(only_if(all_of(*needed), after(self.fetches, indices[:8], x * y)), units)

    def _round_sum(self, lead: Indices, vector: Expr, channel: Expr, taps: Indices, lane: Expr) -> Expr:
        tiling = self.tiling
        pair = flatten((channel, *taps) if tiling.planar_patch else (*taps, channel), self.pair_extents)
        at = (
            *lead,
            vector // tiling.columns,
            pair // tiling.rows,
            pair % tiling.rows,
            vector % tiling.columns,
        )
        if tiling.across == "width":
            return sum(self.total[(*at, cell)] for cell in range(tiling.lanes))
        return self.total[(*at, lane)]
