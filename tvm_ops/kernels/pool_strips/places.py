"""Where a register tile lies in the result, and where the cells under it lie in the source."""

from tvm import tirx

from tvm_ops.kernels.pool_strips.tiling import PoolStripTiling
from tvm_ops.kernels.stages.axes import At, Task, stage
from tvm_ops.kernels.stages.markers import Expr, all_of, at_most, index, lowered, only_if, with_producers
from tvm_ops.kernels.stages.views import View
from tvm_ops.problem.strides import Strided


class Places:
    """The axes `tiles` pick a register tile, and `tile` are its own. Its source goes by `rows` and cell."""

    def __init__(self, tiling: PoolStripTiling, streamed: Expr) -> None:
        self.tiling, self.task, self._streamed = tiling, Task(**tiling.grid), streamed
        self._source, self._result = Strided.of(tiling.problem.inputs[0]), View.of(tiling.problem.outputs[0])
        strips = {"phase_d": tiling.depth.phases, "band": tiling.bands, "strip": tiling.strips}
        self.tiles = strips | {"vector": tiling.vectors}
        self.tile = {"line": tiling.tile[0], "target": tiling.tile[1], "lane": tiling.lanes}
        self.rows = {"tap_d": tiling.depth.taps, "row": tiling.rows}
        bands = {"phase_d": tiling.depth.phases, "band": tiling.bands}
        self.starts = stage("starts", bands | self.rows, self._start, whole_from="tap_d")
        self.offsets = stage("offsets", strips | {"cell": tiling.cells}, self._offset, whole_from="cell")

    def channel(self, at: At) -> Expr:
        """The last vector steps back over the one before, so none needs a mask."""
        tiling = self.tiling
        last = tiling.problem.channels - tiling.lanes
        return at_most(at.vector * tiling.lanes, last, (tiling.vectors - 1) * tiling.lanes) + at.lane

    def first(self, band: Expr, strip: Expr) -> list[Expr]:
        """The (d, h, w) of a register tile's first position."""
        tiling, task = self.tiling, self.task
        return [
            task.plane - tiling.lead,
            (task.block_h * lowered(tiling.bands) + band) * tiling.lines,
            (task.block_w * lowered(tiling.strips) + strip) * tiling.positions,
        ]

    def target(self, at: At) -> list[Expr]:
        steps = zip(self.first(at.band, at.strip), self.tiling.sweeps, strict=True)
        d, h, w = (first * sweep.phases for first, sweep in steps)
        return [d + at.phase_d, h + at.line, w + at.target]

    def _in_result(self, at: At) -> list[Expr]:
        """Whether any of the register tile is."""
        cell = self.target(at.moved(line=0, target=0))
        inside = (at < lowered(sweep.target) for at, sweep in zip(cell, self.tiling.sweeps, strict=True))
        return [cell[0] >= 0, *inside]

    def source(self, at: At) -> list[Expr]:
        (depth, height, width), (d, h, w) = self.tiling.sweeps, self.first(at.band, at.strip)
        return [
            d * depth.step + depth.first(at.phase_d) + at.tap_d * depth.spacing,
            h * height.step + height.extremes[0] + at.row,
            w * width.step + width.extremes[0] + at.cell,
        ]

    def _start(self, at: At) -> Expr:
        """The offset of a source row, or where `has_row` fails a negative number."""
        (depth, height, _), (d, h, _) = self.tiling.sweeps, self.source(at.moved(strip=0, cell=0))
        inside = (d >= 0, d < lowered(depth.source), h >= 0, h < lowered(height.source))
        if not self.tiling.skips_rows:
            d, h = (
                tirx.min(tirx.max(cell, index(0)), index(sweep.source - 1))
                for cell, sweep in ((d, depth), (h, height))
            )
        start = index(self._source.offset((self.task.item, 0, d, h, 0), lowered))
        exists = all_of(*depth.has_tap(at.phase_d, at.tap_d), *inside)
        return tirx.Select(exists, start, index(-1)) if self.tiling.skips_rows else start

    def has_row(self, at: At) -> Expr:
        return self.starts(at) >= 0 if self.tiling.skips_rows else True

    def _offset(self, at: At) -> Expr:
        """A cell beyond the row's ends reads the last one, which spares a branch for each."""
        w = self.source(at.moved(tap_d=0, row=0))[2]
        w = tirx.min(tirx.max(w, index(0)), index(self.tiling.width.source - 1))
        return w * lowered(self.tiling.problem.channels)

    def nearest(self, at: At) -> list[Expr]:
        """The channel counts on through the source. From tables, a cell's offset costs no instruction."""
        return [0, self.starts(at) + self.channel(at) + self.offsets(at), 0, 0, 0]

    def beyond(self, at: At) -> Expr:
        """All bits set for such a cell, and else none."""
        w = self.source(at.moved(tap_d=0, row=0))[2]
        return (w | index(self.tiling.width.source - 1) - w) >> 63

    def write(self, at: At, value: Expr) -> Expr:
        (_, height, width), (d, h, w) = self.tiling.sweeps, self.target(at)
        place, inside = (
            (self.task.item, self.channel(at), d, h, w),
            all_of(h < lowered(height.target), w < lowered(width.target)),
        )
        written = self._result.write(place, value, inside, self._streamed)
        return only_if(all_of(*map(with_producers, self._in_result(at))), written)
