"""Maxima and averages: down the columns under a strip first, which its windows share, and then along it."""

import functools

from tvm import te, tirx

from tvm_ops.kernels.pool.reducers import divisor, maximum, nan_or_larger
from tvm_ops.kernels.pool_strips.places import Places
from tvm_ops.kernels.stages.axes import At, Stage, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, only_if, outgrows
from tvm_ops.kernels.stages.prefetch import after, prefetch_runs
from tvm_ops.kernels.stages.views import View


class PoolStrips:
    """For each register tile: `columns`, and from those its `result`."""

    def __init__(self, places: Places) -> None:
        self.places, self.tiling = places, (tiling := places.tiling)
        self.x, self.is_max = View.of(tiling.problem.x), tiling.problem.kind == "max"
        self.fetches = [self._prefetches()] if tiling.prefetched else []
        self.columns = stage(
            "columns", places.tiles | {"cell": tiling.cells, "lane": tiling.lanes},
            lambda at: only_if(places.has_row(at), self.x.read(places.nearest(at), tiling.dtype)),
            places.rows, whole_from="cell", reducer=maximum if self.is_max else te.sum,
        )  # fmt: skip
        self.result = stage("result", places.tiles | places.tile, self._result)
        self.launch = Launch(places.task, self.result)

    def _column(self, at: At) -> Expr:
        """A repeated cell changes no maximum, but a sum must leave it out."""
        if self.is_max or not self.tiling.width.padded:
            return self.columns(at)
        bits = f"int{8 * self.tiling.item_bytes}"
        kept = tirx.reinterpret(bits, self.columns(at)) & ~self.places.beyond(at).astype(bits)
        return tirx.reinterpret(self.tiling.dtype, kept)

    def _result(self, at: At) -> Expr:
        tiling, width = self.tiling, self.tiling.width
        columns = [self._column(at.moved(cell=at.target * width.step + tap)) for tap in range(width.taps)]
        if self.is_max:
            value = functools.reduce(nan_or_larger, (tirx.convert(column) for column in columns))
        else:
            value = sum(columns[1:], columns[0]) / divisor(
                tiling.problem, self.places.target(at), tiling.dtype
            )
        return self.places.write(at, after(self.fetches, at, value))

    def _prefetches(self) -> Stage:
        """What the same strip of the next line is the first to read. After the last comes the next plane."""
        tiling, places = self.tiling, self.places
        depth, height, width = tiling.sweeps
        planes, rows = min(depth.step, depth.taps), min(height.step, height.taps)

        def start(at: At) -> list[Expr]:
            plane = (at.band + 1 >= index(tiling.bands)).astype("int64")
            band = (at.band + 1) * (1 - plane)
            tap_d, row = (
                plane * depth.step + depth.taps - 1 - at.piece // rows,
                height.taps - 1 - at.piece % rows,
            )
            return [places.task.item, *places.source(at.moved(band=band, tap_d=tap_d, row=row, cell=0))]

        # From a cache, the hardware fetches fast enough.
        is_far = outgrows(tiling.problem.nbytes, tiling.machine.last_level_bytes // 2)
        cells = tiling.positions * width.step if width.positions != 1 else tiling.cells
        return prefetch_runs(self.x, places.tiles, planes * rows, cells, start, lambda _: is_far)
