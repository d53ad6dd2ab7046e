"""The source under a block of positions, staged in cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm_ops.kernels.conv.sharing import LINE_CHANNELS
from tvm_ops.kernels.direct.tiling import Blocking
from tvm_ops.kernels.stages.axes import At, Axes, Stage, each
from tvm_ops.kernels.stages.markers import Expr, lowered
from tvm_ops.kernels.stages.prefetch import prefetches
from tvm_ops.kernels.stages.staging import Region, staged
from tvm_ops.kernels.stages.views import View
from tvm_ops.problem.sizes import Extent, ceil_div, is_open

# The (n, d, h, w) of a block, its group, its chunk of filters, and its first channel in the group
Place = tuple[Sequence[Expr], Expr, Expr, Expr]


class Patch:
    """Holds every channel that a task's filters read.

    Across groups each lane needs a source channel of its own, so the patch has a slice for each tile of
    filters and each `member` of a group. Open channels that are transposed go in slices too, since
    that takes a constant count.
    """

    def __init__(
        self,
        tiling: Blocking,
        view: View,
        outer: Axes,
        channels: Extent,
        planar: bool,
        place: Callable[[At], Place],
        summed: Expr | None = None,
    ) -> None:
        """`summed` is how many of the block's positions along W have sums, if perhaps not all."""
        self.tiling, self.view, self.grouped = tiling, view, tiling.across == "groups"
        cells = [footprint.cells for footprint in tiling.footprints]
        region = Region(outer, cells, channels, planar, tiling.vector, twinned=tiling.twins > 1)
        if self.grouped:
            slices = {"filter_tile": tiling.chunk_tiles, "member": channels}
            region = Region(outer, cells, tiling.tile_filters, False, tiling.lanes, slices)
            channels *= ceil_div(tiling.chunk_filters, tiling.geometry.target_channels)
        elif planar and is_open(channels):
            region = replace(region, channels=LINE_CHANNELS, slices={"slice": channels // LINE_CHANNELS})
        # A vector is skipped by its first cell, so no residue's run may begin inside one.
        if summed is not None and tiling.footprints[3].residue_cells % tiling.vector == 0:
            region = replace(region, is_read=lambda at: tiling.footprints[3].is_under(at.cell_w, summed))
        self._box = (cells[0], channels, *cells[1:])
        self.staged = staged("patch", view, tiling.word, region, lambda at: self._locate(at, place(at)))

    def _locate(self, at: At, place: Place) -> Sequence[Expr]:
        tiling, (blocks, group, chunk, first), channel = self.tiling, place, at.channel
        n, d, h, w = (
            footprint.source_cell(block, cell)
            for footprint, block, cell in zip(tiling.footprints, blocks, at.each("cell"), strict=True)
        )
        if self.grouped:
            filter_ = chunk * tiling.chunk_filters + at.filter_tile * tiling.tile_filters + at.channel
            group, channel = filter_ // tiling.geometry.target_channels, at.member
        channel = at.slice * LINE_CHANNELS + channel if "slice" in at else channel
        return n, group * lowered(tiling.geometry.source_channels) + first + channel, d, h, w

    def prefetches(self, slots: Axes, following: Callable[[At], Place]) -> list[Stage]:
        def start(at: At) -> Sequence[Expr]:
            return self._locate(
                at.moved(filter_tile=0, member=0, channel=0), following(at.moved(twin=at.box))
            )

        return prefetches(self.view, self.staged.region.outer, slots, self.tiling.twins, self._box, start)

    def read(
        self, at: At, position: Sequence[Expr], phases: Sequence[Expr], taps: Sequence[Expr], channel: Expr,
        filter_: Expr,
    ) -> Expr:  # fmt: skip
        """`filter_` counts within the filter_tile of `at`."""
        steps = zip(self.tiling.footprints, position, phases, taps, strict=True)
        at = at.moved(**each("cell", [footprint.cell(*step) for footprint, *step in steps]))
        if "slice" in self.staged.copy.axes:
            return self.staged.copy(at, slice=channel // LINE_CHANNELS, channel=channel % LINE_CHANNELS)
        return self.staged.copy(at, member=channel, channel=filter_ if self.grouped else channel)
