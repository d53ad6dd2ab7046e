"""The weights contraction by its definition."""

from collections.abc import Sequence

from tvm_ops.kernels.conv.collection import Collection
from tvm_ops.kernels.direct.patch import Patch, Place
from tvm_ops.kernels.direct.tiling import GradientTiling
from tvm_ops.kernels.stages.axes import At, Coordinates, each, flatten, unflatten
from tvm_ops.kernels.stages.markers import Expr, at_most, lowered
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.kernels.stages.prefetch import prefetches
from tvm_ops.kernels.stages.staging import Region, staged
from tvm_ops.problem.sizes import divides, is_open


class DirectGradient:
    """For each block of positions: `patch` and `grad`, then `sums` for each register tile, into `total`."""

    def __init__(self, tiling: GradientTiling) -> None:
        self.tiling, split = tiling, tiling.split
        # Zeros stand in for padding and for the rest of a last block, and must not meet a non-finite value.
        self.collection = collection = Collection(
            tiling.problem, tiling.geometry, split, reports=not tiling.literal
        )
        channels, taps = {"source_channel": split.chunk_channels}, each("tap", tiling.geometry.kernel)
        self.pairs = channels | taps if tiling.planar_patch else taps | channels
        outer = collection.blocks
        self.blocks = Coordinates.of(outer, 1 + tiling.prefetched, collection.block_number, tiling.blocks)
        self.patch = Patch(
            tiling, collection.x, outer, split.chunk_channels, tiling.planar_patch, self._place
        )
        region = Region(outer, tiling.block, split.chunk_filters, tiling.across == "width", tiling.vector)
        self.grad = staged("grad", collection.y, tiling.word, region, self._grad_cell)

        tiles, self.fetches = {"filter_tile": tiling.chunk_tiles, "row_tile": tiling.row_tiles}, []
        if tiling.prefetched:
            box = (tiling.block[0], split.chunk_filters, *tiling.block[1:])
            self.fetches += self.patch.prefetches(tiles, lambda at: self._place(at, ahead=1))
            self.fetches += prefetches(
                collection.y, outer, tiles, 1, box, lambda at: self._grad_cell(at.moved(channel=0), ahead=1)
            )
        steps = each("unit", tiling.unit_block)
        self.sums = micro_kernel(outer | tiles, tiling, steps, tiling.word, self._factors, self.fetches)
        self.total = collection.round_total(self.sums)
        collection.collect(self._round_sum)

    def _place(self, at: At, ahead: int = 0) -> Place:
        task = self.collection.task
        return (
            self.blocks(at, ahead),
            task.group,
            task.filter_chunk,
            task.channel_chunk * self.tiling.split.chunk_channels,
        )

    def _in_volume(self, at: At, position: Sequence[Expr], ahead: int = 0) -> list[Expr]:
        places = zip(self.blocks(at, ahead), self.tiling.block, position, strict=True)
        return [block * size + within for block, size, within in places]

    def _grad_cell(self, at: At, ahead: int = 0) -> Sequence[Expr]:
        n, *cell = self._in_volume(at, at.each("cell"), ahead)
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
            task.filter_chunk * tiling.chunk_filters + first_filter < tiling.filters,
        ]
        firsts = self._in_volume(at, (*rows, unit * tiling.width_lanes))
        for axis, cell, first, size in zip(axes, cells, firsts, tiling.block, strict=True):
            if tiling.literal:
                needed += [cell >= 0, cell < lowered(axis.size)]
            zeros_serve = (
                tiling.staged and tiling.staged_grad and not tiling.literal and not is_open(axis.out)
            )
            if not zeros_serve and not divides(size, axis.out):
                needed.append(first < lowered(axis.out))

        if tiling.staged:
            x = self.patch.read(at, position, (0,) * 4, taps, pair.source_channel, filter_)
        else:
            channel = task.channel_chunk * split.chunk_channels + pair.source_channel
            channel = at_most(
                channel, split.channels - 1, split.grid["channel_chunk"] * split.chunk_channels - 1
            )
            x = collection.x.cell((cells[0], task.group * split.channels + channel, *cells[1:]))
        in_grad = at.moved(**each("cell", position), channel=first_filter + filter_)
        y = self.grad.copy(in_grad) if tiling.staged_grad else collection.y.cell(self._grad_cell(in_grad))
        return Factors(x, y, needed)

    def _round_sum(self, at: At) -> Expr:
        tiling, pair = self.tiling, flatten([at[axis] for axis in self.pairs], list(self.pairs.values()))
        at = at.moved(
            filter_tile=at.vector // tiling.columns, column=at.vector % tiling.columns,
            row_tile=pair // tiling.rows, row=pair % tiling.rows,
        )  # fmt: skip
        if tiling.across == "width":
            return sum(self.total(at, lane=lane) for lane in range(tiling.lanes))
        return self.total(at)
