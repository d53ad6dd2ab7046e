"""The forward and data contractions by Winograd's algorithm: transform, multiply, transform back."""

import math

from tvm import te

from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.direct.gather import Indices, at_most
from tvm_ops.kernels.stages.markers import (
    Expr,
    Tensor,
    all_of,
    only_if,
    over,
    put,
    report_non_finite,
    stage,
    status_word,
)
from tvm_ops.kernels.stages.prefetch import after, prefetch
from tvm_ops.kernels.stages.views import flatten
from tvm_ops.kernels.stages.words import multiply, settled, word_dtype
from tvm_ops.kernels.winograd.domain import prefetch_runs, run_origin, transformed
from tvm_ops.kernels.winograd.separable import separable, tile_stage
from tvm_ops.kernels.winograd.tiling import WinogradTiling
from tvm_ops.machine.table import LINE_BYTES, lanes_for
from tvm_ops.problem.sizes import ceil_div, round_up

_WEIGHTS_AHEAD_BYTES = 4096  # at the least: about the latency of memory
_STREAMED_WEIGHT_BYTES = 16 << 20  # packed weights past this leave the caches before they are read


class WinogradCompute:
    """Stages are indexed (group, chunk, block, pass, ...)."""

    def __init__(self, tiling: WinogradTiling) -> None:
        self.tiling, geometry = tiling, tiling.geometry
        channels = geometry.source_channels
        self.panel = (tiling.pass_tiles, *tiling.folds, tiling.words, tiling.tile_filters)
        # Packing writes every point's panel at once, so they lie an odd number of lines apart.
        line = LINE_BYTES // tiling.item_bytes
        pitch = (ceil_div(math.prod(self.panel), line) | 1) * line
        shape = (geometry.groups, tiling.all_passes, *tiling.points, pitch)
        self.operands = GatherOperands(tiling.problem, shape, word_dtype(tiling.word))
        self._write_pack(streamed=math.prod(shape) * tiling.item_bytes > _STREAMED_WEIGHT_BYTES)

        self.status = status_word() if tiling.word.size == 1 else None
        self.source = transformed(
            "source",
            tiling,
            self.operands.source,
            True,
            tiling.tasks,
            channels,
            lambda task: (task[2], task[0] * channels),
        )
        self.lead = (*tiling.tasks, tiling.passes)
        shape = (*self.lead, *tiling.points, tiling.row_tiles * tiling.rows, tiling.pass_filters)
        self.fetches = []
        if tiling.prefetched:
            slots, source, target = (
                (tiling.passes, *tiling.points),
                self.operands.source,
                self.operands.target,
            )
            self.fetches = [
                prefetch_runs(
                    tiling,
                    source,
                    True,
                    tiling.tasks,
                    slots,
                    channels,
                    lambda task: (task[2] + 1, task[0] * channels),
                )
            ]
            if not tiling.streamed:
                self.fetches.append(
                    prefetch_runs(
                        tiling,
                        target,
                        False,
                        self.lead,
                        tiling.points,
                        tiling.pass_filters,
                        lambda at: (at[2], at[0] * tiling.filters + self._first_filter(at)),
                    )
                )
        self.weight_fetches = [self._prefetch_weights()]
        self.product = stage("sums", shape, self._product)
        self.points = stage("points", shape, lambda *i: self.product[i], whole=5)

        self.line, lanes = tiling.line(tiling.pass_filters)
        if tiling.pass_filters % lanes:
            self.line = lanes = tiling.lanes
        self.tiles = (*self.lead, tiling.runs, tiling.pass_filters // self.line, tiling.run)
        matrices = [transform.a for transform in tiling.transforms]
        self.output = separable("output", matrices, (0, 1, 2), self._point, self.tiles, self.line, lanes)
        self.turn_lanes = lanes_for(tiling.run * self.output.extents[2], tiling.vector)
        if geometry.target.planar:
            self.result = self._turned_result()
        else:
            self.result = tile_stage("result", self.tiles, self.output.extents, self.line, self._result)

    def _packed(self, group: Expr, pass_: Expr, points: Indices, within: Indices) -> Expr:
        return self.operands.packed[(group, pass_, *points, flatten(within, self.panel))]

    def _write_pack(self, streamed: bool) -> None:
        tiling = self.tiling
        tiles = (tiling.geometry.groups, tiling.filter_tiles, tiling.words)

        def load(tile: Indices, taps: Indices, filter_: Expr) -> Expr:
            group, filter_tile, channel = tile
            reaches = tiling.filter_tiles * tiling.tile_filters - 1
            filter_ = at_most(filter_tile * tiling.tile_filters + filter_, tiling.filters - 1, reaches)
            return self.operands.read_weight(tiling.word, group, channel, filter_, taps, linear=True)

        def pack(tile: Indices, at: Indices, filter_: Expr) -> Expr:
            group, filter_tile, channel = tile
            points, folds = zip(
                *((row // count, row % count) for row, count in zip(at, tiling.folds, strict=True)),
                strict=True,
            )
            within = (filter_tile % tiling.pass_tiles, *folds, channel, filter_)
            cell = self._packed(group, filter_tile // tiling.pass_tiles, points, within)
            whole_lines = (
                tiling.tile_filters * tiling.item_bytes == LINE_BYTES
                or tiling.lanes * tiling.item_bytes == LINE_BYTES
            )
            return put(
                cell,
                settled(tiling.word, self.weights.read(tile, at, filter_)),
                stream=streamed and whole_lines,
            )

        matrices = [t.g * (t.denominator if tiling.word.size > 1 else 1) for t in tiling.transforms]
        self.weights = separable(
            "weights", matrices, (2, 1, 0), load, tiles, tiling.tile_filters, tiling.lanes, costly_read=True
        )
        self.pack = tile_stage("pack", tiles, self.weights.extents, tiling.tile_filters, pack)

    def _first_filter(self, lead: Indices) -> Expr:
        return (lead[1] * self.tiling.passes + lead[3]) * self.tiling.pass_filters

    def _prefetch_weights(self) -> Tensor:
        """Row tiles share a panel, so memory would idle during all but the first. Instead each step of each
        fetches its share of a later panel."""
        tiling, line = self.tiling, LINE_BYTES // self.tiling.item_bytes
        steps = (tiling.row_tiles, *self.panel[1:-1])
        share = ceil_div(tiling.tile_filters, tiling.row_tiles)
        distance = max(math.prod(self.panel[1:]), _WEIGHTS_AHEAD_BYTES // tiling.item_bytes)

        def fetch(*indices: Expr) -> Expr:
            group, chunk, _, pass_, *points, filter_tile = indices[:8]
            within = (
                filter_tile,
                *[0] * 4,
                distance + flatten(indices[8:-2], steps) * share + indices[-1] * line,
            )
            return prefetch(self._packed(group, chunk * tiling.passes + pass_, points, within))

        shape = (*self.lead, *tiling.points, tiling.pass_tiles, *steps, 1, ceil_div(share, line))
        return stage("weights_ahead", shape, fetch, whole=2)

    def _product(self, *indices: Expr) -> Expr:
        tiling, lead, points, (tile, filter_) = self.tiling, indices[:4], indices[4:7], indices[7:]
        folds, channel = [over(count, "fold") for count in tiling.folds], over(tiling.words, "channel")
        rows = [point * count + fold for point, count, fold in zip(points, tiling.folds, folds, strict=True)]
        tile = at_most(tile, tiling.block_tiles - 1, tiling.row_tiles * tiling.rows - 1)
        filter_tile = filter_ // tiling.tile_filters
        within = (filter_tile, *folds, channel, filter_ % tiling.tile_filters)
        weight = self._packed(lead[0], lead[1] * tiling.passes + lead[3], points, within)
        needed = self._first_filter(lead) + filter_tile * tiling.tile_filters < tiling.filters
        product = multiply(tiling.word, self.source.read(lead[:3], rows, tile, channel), weight)
        step = (*indices[:7], filter_tile, indices[7] // tiling.rows, *folds, channel)
        product = after(self.weight_fetches, step, product)
        return te.sum(only_if(needed, after(self.fetches, indices[:7], product)), [*folds, channel])

    def _point(self, tile: Indices, points: Indices, filter_: Expr) -> Expr:
        run, line, within = tile[4:]
        return self.points[(*tile[:4], *points, run * self.tiling.run + within, line * self.line + filter_)]

    def _finish(
        self, total: Expr, outer: Indices, rows: Indices, w: Expr, filter_: Expr, valid: Expr
    ) -> Expr:
        """`outer` ends with the run and the line; `rows` and `w` place the sum in that run."""
        tiling = self.tiling
        n, d, h, first_w = run_origin(tiling, outer[2], outer[4], source=False)
        d, h = (
            start + row * t.spread for start, row, t in zip((d, h), rows, tiling.transforms, strict=False)
        )
        filter_ = self._first_filter(outer) + outer[5] * self.line + filter_
        at = (n, outer[0] * tiling.filters + filter_, d, h, first_w + w)
        in_group = filter_ < tiling.filters if tiling.geometry.groups > 1 else True
        if self.status is None:  # the weights were doubled on some axes to keep them whole
            total = total >> sum(transform.denominator == 2 for transform in tiling.transforms)
        written = self.operands.finish(total, at, all_of(valid, in_group), tiling.streamed)
        if self.status is None:
            return written
        # The transforms smear a non-finite value over its tile. Tested before an activation can hide it.
        return written + report_non_finite(
            self.status, total, all_of(valid, in_group, self.operands.target.inside(at))
        )

    def _result(self, tile: Indices, at: Indices, filter_: Expr) -> Expr:
        w = self.tiling.within_run(tile[-1], at[2], source=False)
        return self._finish(self.output.read(tile, at, filter_), tile[:-1], at[:2], w, filter_, True)

    def _turned_result(self) -> Tensor:
        """For NCDHW: a run's results are kept by tile, then by cell, and written in vectors along W."""
        tiling, (depth, height, outputs) = self.tiling, self.output.extents
        spread, cells = tiling.run_spread, tiling.run * outputs

        def last_pass(*indices: Expr) -> Expr:
            d, h, group, cell, phase, filter_ = indices[-6:]
            return self.output.read((*indices[:-6], group * spread + phase), (d, h, cell), filter_)

        rows = (*self.tiles[:-1], depth, height)
        by_tile = stage("run", (*rows, tiling.run // spread, outputs, spread, self.line), last_pass, whole=6)

        def cell_of_row(*indices: Expr) -> Expr:
            *row, w, filter_ = indices
            return only_if(
                w < cells,
                by_tile[(*row, w // (outputs * spread), w // spread % outputs, w % spread, filter_)],
            )

        shape = (*rows, round_up(cells, self.turn_lanes), self.line)
        by_cell = stage("row", shape, cell_of_row, whole=2)
        return stage(
            "result",
            shape,
            lambda *i: self._finish(by_cell[i], i[:-4], i[-4:-2], i[-2], i[-1], i[-2] < cells),
        )
