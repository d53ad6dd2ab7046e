"""The weights contraction by its definition."""

import math
from collections.abc import Sequence

from tvm import tirx

from tvm_ops.kernels.conv.collection import Collection
from tvm_ops.kernels.direct.patch import Patch, Place
from tvm_ops.kernels.direct.tiling import GradientTiling
from tvm_ops.kernels.stages.axes import At, Coordinates, each, flatten, unflatten
from tvm_ops.kernels.stages.markers import Expr, at_most, index, lowered
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.kernels.stages.prefetch import Line, lines_from, prefetches, with_prefetches
from tvm_ops.kernels.stages.staging import Region, staged
from tvm_ops.kernels.stages.views import View
from tvm_ops.problem.sizes import Extent, capped, ceil_div, divides, is_open


class DirectGradient:
    """For each block of positions: `patch` and `grad`, then `sums` for each register tile, into `total`."""

    def __init__(self, tiling: GradientTiling) -> None:
        self.tiling, split = tiling, tiling.split
        self.collection = collection = Collection(tiling.problem, tiling.machine, tiling.geometry, split)
        channels, taps = {"source_channel": split.chunk_channels}, each("tap", tiling.geometry.kernel)
        self.pairs = channels | taps if tiling.planar_patch else taps | channels
        outer = collection.blocks
        self.blocks = Coordinates.of(outer, 1 + tiling.prefetched, collection.block_number, tiling.blocks)
        self.patch = Patch(
            tiling, collection.x, outer, split.chunk_channels, tiling.planar_patch, self._place
        )
        planar, twinned = tiling.across == "width", tiling.twins > 1
        region = Region(outer, tiling.block, split.chunk_filters, planar, tiling.vector, twinned=twinned)
        self.grad = staged("grad", collection.y, tiling.word, region, self._grad_cell)

        tiles, self.fetches = {"filter_tile": tiling.chunk_tiles, "row_tile": tiling.row_tiles}, []
        if tiling.prefetched and not tiling.source_per_step:
            self.fetches += self.patch.prefetches(tiles, lambda at: self._place(at, later=1))
        if tiling.prefetched and not tiling.grad_per_step:
            box = (tiling.block[0], split.chunk_filters, *tiling.block[1:])
            self.fetches += prefetches(
                collection.y,
                outer,
                tiles,
                tiling.twins,
                box,
                lambda at: self._grad_cell(at.moved(channel=0, twin=at.box), later=1),
            )
        steps = each("unit", tiling.unit_block)
        self.sums = micro_kernel(outer | tiles, tiling, steps, tiling.word, self._factors, self.fetches)
        self.total = collection.round_total(self.sums)
        collection.collect(self._round_sum)

    def _block(self, at: At, later: int) -> list[Expr]:
        block, axis = self.blocks(at, later), self.tiling.twin_axis
        block[axis] = block[axis] * self.tiling.twins + at.get("twin", 0)
        return block

    def _place(self, at: At, later: int = 0) -> Place:
        task = self.collection.task
        return (
            self._block(at, later),
            task.group,
            task.filter_chunk,
            task.channel_chunk * self.tiling.split.chunk_channels,
        )

    def _in_volume(self, at: At, position: Sequence[Expr], later: int = 0) -> list[Expr]:
        places = zip(self._block(at, later), self.tiling.block, position, strict=True)
        return [block * size + within for block, size, within in places]

    def _grad_cell(self, at: At, later: int = 0) -> Sequence[Expr]:
        n, *cell = self._in_volume(at, at.each("cell"), later)
        return (n, self.collection.first_filter + at.channel, *cell)

    def _factors(self, at: At) -> Factors:
        tiling, split, collection, task = (
            self.tiling,
            self.tiling.split,
            self.collection,
            self.collection.task,
        )
        *rows, unit = at.each("unit")
        by_width, axes = tiling.across == "width", tiling.geometry.axes
        position = [*rows, unit * tiling.lanes + at.lane if by_width else unit]
        filter_ = at.column if by_width else at.column * tiling.lanes + at.lane
        number = at_most(
            at.row_tile * tiling.rows + at.row, tiling.pairs - 1, tiling.row_tiles * tiling.rows - 1
        )
        pair = At(zip(self.pairs, unflatten(number, list(self.pairs.values())), strict=True))
        taps, first_filter = (0, *pair.each("tap")), at.filter_tile * tiling.tile_filters
        cells = [
            place * axis.stride + tap * axis.dilation - axis.before
            for axis, place, tap in zip(axes, self._in_volume(at, position), taps, strict=True)
        ]

        needed = [
            collection.block_number(at) < lowered(split.blocks),
            task.filter_chunk * tiling.chunk_filters + first_filter < lowered(tiling.filters),
        ]
        firsts = self._in_volume(at, (*rows, unit * tiling.width_lanes))
        for axis, first, size in zip(axes, firsts, tiling.spans, strict=True):
            zeros_serve = tiling.staged and tiling.staged_grad and not is_open(axis.out)
            if not zeros_serve and not divides(size, axis.out):
                needed.append(first < lowered(axis.out))

        if tiling.staged:
            x = self.patch.read(at, position, (0,) * 4, taps, pair.source_channel, filter_)
        else:
            channel = task.channel_chunk * split.chunk_channels + pair.source_channel
            channel = at_most(
                channel, split.channels - 1, split.grid["channel_chunk"] * split.chunk_channels - 1
            )
            x = collection.x.cell((cells[0], task.group * lowered(split.channels) + channel, *cells[1:]))
        in_grad = at.moved(**each("cell", position), channel=first_filter + filter_)
        y = self.grad.copy(in_grad) if tiling.staged_grad else collection.y.cell(self._grad_cell(in_grad))
        lines: list[Line] = []
        for twin in range(tiling.twins):
            lines += self._source_lines(at.moved(twin=twin)) if tiling.source_per_step else []
            lines += self._grad_lines(at.moved(twin=twin)) if tiling.grad_per_step else []
        return Factors(x, with_prefetches(tiling.rows, at, lines, y), needed)

    def _later_row(self, at: At) -> list[Expr]:
        """The first position of this step's row, in the block that is being fetched."""
        firsts = self._in_volume(at, (*at.each("unit")[:3], 0))
        return [
            first + distance for first, distance in zip(firsts, self.tiling.prefetch_distance, strict=True)
        ]

    def _share_of_row(
        self, at: At, view: View, start: Sequence[Expr], pitch: Extent, used: int, turn: Expr, turns: int
    ) -> list[Line]:
        """What this step fetches of a row whose positions lie `pitch` apart, with `used` values at each."""
        tiling, (n, channel, *cell) = self.tiling, start
        if is_open(pitch) or 2 * used <= pitch:
            share = ceil_div(used, turns)
            return lines_from(view, (n, channel + at.unit_w * lowered(pitch) + turn * share, *cell), share)
        left = lowered(tiling.geometry.axes[3].out) - self._in_volume(at, (0,) * 4)[3]
        step, share = turn * tirx.min(left, index(tiling.block[3])) + at.unit_w, ceil_div(pitch, turns)
        return lines_from(view, (n, step * share, *cell), share)

    def _tile_in_block(self, at: At) -> tuple[Expr, int]:
        """This register tile's number among those that share out the prefetches, and how many they are."""
        tiling = self.tiling
        if not divides(tiling.chunk_filters, tiling.filters):  # then a tile of filters may be skipped
            return at.row_tile, tiling.row_tiles
        return at.filter_tile * tiling.row_tiles + at.row_tile, tiling.chunk_tiles * tiling.row_tiles

    def _source_lines(self, at: At) -> list[Line]:
        tiling, collection = self.tiling, self.collection
        _, depth, height, width = tiling.geometry.axes
        tile, tiles = self._tile_in_block(at)
        runs = math.prod(tiling.new_rows)
        at_once = ceil_div(runs, tiles)
        teams, (n, d, h, w), lines = ceil_div(runs, at_once), self._later_row(at), []
        pitch = width.stride * tiling.geometry.x.shape[1]
        used = min(width.stride, width.kernel) * tiling.split.chunk_channels
        for run in range(at_once):
            tap_d, back = unflatten(tile % teams * at_once + run, tiling.new_rows)
            cell = (
                d * depth.stride + tap_d * depth.dilation - depth.before,
                h * height.stride + (height.kernel - 1 - back) * height.dilation - height.before,
                w * width.stride - width.before,
            )
            start = (n, collection.first_channel, *cell)
            lines += self._share_of_row(at, collection.x, start, pitch, used, tile // teams, tiles // teams)
        return lines

    def _grad_lines(self, at: At) -> list[Line]:
        tiling, collection, (n, *cell) = self.tiling, self.collection, self._later_row(at)
        turn = self._tile_in_block(at)
        sizes = tiling.geometry.y.shape[1], capped(tiling.chunk_filters, tiling.filters)
        return self._share_of_row(at, collection.y, (n, collection.first_filter, *cell), *sizes, *turn)

    def _round_sum(self, at: At) -> Expr:
        tiling, pair = self.tiling, flatten([at[axis] for axis in self.pairs], list(self.pairs.values()))
        at = at.moved(
            filter_tile=at.vector // tiling.columns, column=at.vector % tiling.columns,
            row_tile=pair // tiling.rows, row=pair % tiling.rows,
        )  # fmt: skip
        if tiling.across == "width":
            return sum(self.total(at, lane=lane) for lane in range(tiling.lanes))
        return self.total(at)
