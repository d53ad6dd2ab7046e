"""The weights contraction by Winograd's algorithm."""

from tvm_ops.kernels.conv.collection import Collection
from tvm_ops.kernels.stages.axes import At, each, stage
from tvm_ops.kernels.stages.markers import Expr, at_most
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.kernels.winograd.domain import Runs, transformed
from tvm_ops.kernels.winograd.separable import separable
from tvm_ops.kernels.winograd.tiling import WinogradGradientTiling


class WinogradGradient:
    """Transforms x with B and y with A's transpose, sums their products over tiles, and applies G's once."""

    def __init__(self, tiling: WinogradGradientTiling) -> None:
        self.tiling, split = tiling, tiling.split
        self.collection = collection = Collection(tiling.problem, tiling.machine, tiling.geometry, split)
        self.runs = runs = Runs(tiling, collection.blocks, collection.block_number)
        x, first_channel, channels = collection.x, collection.first_channel, split.chunk_channels
        y, first_filter, filters = collection.y, collection.first_filter, split.chunk_filters
        self.source = transformed("source", runs, x, True, first_channel, channels)
        self.grad = transformed("grad", runs, y, False, first_filter, filters)

        points, self.fetches = each("point", list(self.source.separable.cells.values())), []
        if tiling.fetches_blocks:
            self.fetches += runs.prefetches(x, True, runs.outer, points, channels, lambda _: first_channel)
            self.fetches += runs.prefetches(y, False, runs.outer, points, filters, lambda _: first_filter)
        outer = runs.outer | points | {"filter_tile": tiling.chunk_tiles, "row_tile": tiling.row_tiles}
        self.sums = micro_kernel(
            outer, tiling, {"slot": tiling.block_tiles}, tiling.word, self._factors, self.fetches
        )
        self.total = collection.round_total(self.sums)

        tiles = {"round": split.rounds} | collection.chunk
        matrices = [transform.g.T for transform in tiling.transforms]
        self.weights = separable(
            "weights", matrices, (0, 1, 2), self._point, tiles, tiling.lanes, tiling.lanes
        )
        self.taps = stage("taps", tiles | self.weights.cells | {"channel": tiling.lanes}, self.weights.read)
        collection.collect(lambda at: self.taps(at, **each("cell", at.each("tap")), channel=at.lane))

    def _factors(self, at: At) -> Factors:
        tiling, rows = self.tiling, at.each("point")
        last, reaches = tiling.split.chunk_channels - 1, tiling.row_tiles * tiling.rows - 1
        channel = at_most(at.row_tile * tiling.rows + at.row, last, reaches)
        filter_ = (at.filter_tile * tiling.columns + at.column) * tiling.lanes + at.lane
        points = [row // folds for row, folds in zip(rows, tiling.folds, strict=True)]
        x, y = self.source.read(at, rows, at.slot, channel), self.grad.read(at, points, at.slot, filter_)
        return Factors(x, y, [self.runs.holds(at, at.slot)])

    def _point(self, at: At) -> Expr:
        rows, columns = self.tiling.rows, self.tiling.columns
        return self.total(
            at, **each("point", at.each("cell")), filter_tile=at.vector // columns,
            column=at.vector % columns,
            row_tile=at.source_channel // rows, row=at.source_channel % rows, lane=at.channel,
        )  # fmt: skip
