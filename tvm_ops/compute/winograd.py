"""The three contractions by Winograd's algorithm: transform tiles, multiply them, transform back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import te

from tvm_ops.compute.access import View, flatten, unflatten
from tvm_ops.compute.direct import Indices, at_most
from tvm_ops.compute.gradient import GradientCompute, block_number, next_block
from tvm_ops.compute.markers import (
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
from tvm_ops.compute.operands import GatherOperands
from tvm_ops.compute.prefetch import after, prefetches
from tvm_ops.compute.separable import Separable, separable, tile_stage
from tvm_ops.compute.staging import Box, Staged, staged
from tvm_ops.compute.words import multiply, read_word, settled, word_dtype
from tvm_ops.problem.base import ceil_div, round_up
from tvm_ops.schedules.machine import LINE_BYTES, lanes_for
from tvm_ops.tiling.winograd import Tiles, WinogradGradientTiling, WinogradTiling

_STREAMED_WEIGHT_BYTES = 16 << 20  # packed weights past this leave the caches before they are read


def _run_origin(tiling: Tiles, block: Expr, run: Expr, source: bool) -> list[Expr]:
    """The (n, d, h, w) where a run's first tile starts, in the source or in the target."""
    n, *tiles = unflatten(block * tiling.runs + run, tiling.run_grid)
    tiles[2] = tiles[2] * tiling.run
    return [n] + [
        tile // t.spread * t.spread * (t.advance if source else t.outputs)
        + tile % t.spread
        + t.first * source
        for tile, t in zip(tiles, tiling.transforms, strict=True)
    ]


def _prefetch(
    tiling: Tiles,
    view: View,
    source: bool,
    lead: Sequence[int],
    slots: Sequence[int],
    channels: int,
    where: Callable[[Indices], Indices],
) -> Tensor:
    """Of a block's runs. `where` gives the block and first channel."""

    def start(at: Indices, run: Expr, rows: Indices) -> Indices:
        block, first_channel = where(at)
        n, d, h, w = _run_origin(tiling, block, run, source)
        return (
            n,
            first_channel,
            d + rows[1] * tiling.transforms[0].spread,
            h + rows[2] * tiling.transforms[1].spread,
            w,
        )

    box = (1, channels, *tiling.run_extents(source))
    return prefetches(
        "source_ahead" if source else "target_ahead", view, lead, slots, tiling.runs, box, start
    )


@dataclass(frozen=True)
class Transformed:
    """A block's tiles in Winograd's domain, indexed (lead..., points..., run, tile, line, channel).

    A product that sums over tiles wants them side by side instead: then `by_line` puts the line first.
    """

    tensor: Tensor
    passes: Separable
    patch: Staged | None
    run: int
    line: int
    by_line: bool

    def read(self, lead: Indices, points: Indices, tile: Expr, channel: Expr) -> Expr:
        tiles, line = (tile // self.run, tile % self.run), channel // self.line
        return self.tensor[
            (*lead, *points, *((line, *tiles) if self.by_line else (*tiles, line)), channel % self.line)
        ]


def transformed(
    name: str,
    tiling: Tiles,
    view: View,
    source: bool,
    lead: Sequence[int],
    channels: int,
    where: Callable[[Indices], Indices],
) -> Transformed:
    """Applies B to the source, or A's transpose to the target. `where` gives the block and first channel."""
    transforms, word = tiling.transforms, tiling.word
    matrices = [transform.b if source else transform.a.T for transform in transforms]
    line, lanes = tiling.line(ceil_div(channels, word.size))
    lines = ceil_div(channels, line * word.size)

    def locate(outer: Indices, rows: Indices, w: Expr, channel: Expr) -> Indices:
        block, first_channel = where(outer[:-2])
        n, d, h, first_w = _run_origin(tiling, block, outer[-2], source)
        d, h = (start + row * t.spread for start, row, t in zip((d, h), rows, transforms, strict=False))
        return n, first_channel + outer[-1] * line * word.size + channel, d, h, first_w + w

    outer, patch = (*lead, tiling.runs, lines), None
    *rows, cells = tiling.run_extents(source)
    if view.strided.planar:
        box = Box(outer, rows, cells, line * word.size, False, tiling.vector)
        patch = staged(f"{name}_patch", view, word, box, locate, linear=True)

    def load(tile: Indices, at: Indices, channel: Expr) -> Expr:
        cell = (tile[:-1], at[:2], tiling.within_run(tile[-1], at[2], source))
        if patch:
            return patch.read(*cell, channel)
        # Channels past the last meet zero weights, so any value will do.
        return read_word(
            word, channel, line * word.size, view.dtype, lambda c: view.stored(locate(*cell, c)), linear=True
        )

    passes = separable(
        name, matrices, (2, 1, 0), load, (*outer, tiling.run), line, lanes, costly_read=not patch
    )
    by_line = tiling.problem.contraction == "weights"

    def last_pass(*indices: Expr) -> Expr:
        run, tile, which_line = (*indices[-3:-1], indices[-4]) if by_line else indices[-4:-1]
        return settled(word, passes.read((*indices[:-7], run, which_line, tile), indices[-7:-4], indices[-1]))

    tiles = (lines, tiling.runs, tiling.run) if by_line else (tiling.runs, tiling.run, lines)
    tensor = stage(name, (*lead, *passes.extents, *tiles, line), last_pass, whole=7)
    return Transformed(tensor, passes, patch, tiling.run, line, by_line)


class WinogradCompute:
    """The forward and data contractions. Stages are indexed (group, chunk, block, pass, ...)."""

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
                _prefetch(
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
                    _prefetch(
                        tiling,
                        target,
                        False,
                        self.lead,
                        tiling.points,
                        tiling.pass_filters,
                        lambda at: (at[2], at[0] * tiling.filters + self._first_filter(at)),
                    )
                )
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
        return te.sum(only_if(needed, after(self.fetches, indices[:7], product)), [*folds, channel])

    def _point(self, tile: Indices, points: Indices, filter_: Expr) -> Expr:
        run, line, within = tile[4:]
        return self.points[(*tile[:4], *points, run * self.tiling.run + within, line * self.line + filter_)]

    def _finish(
        self, total: Expr, outer: Indices, rows: Indices, w: Expr, filter_: Expr, valid: Expr
    ) -> Expr:
        """`outer` ends with the run and the line; `rows` and `w` place the sum in that run."""
        tiling = self.tiling
        n, d, h, first_w = _run_origin(tiling, outer[2], outer[4], source=False)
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
                _prefetch(
                    tiling,
                    self.x,
                    True,
                    lead,
                    slots,
                    split.chunk_channels,
                    lambda at: first_channel(next_block(at)),
                ),
                _prefetch(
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
