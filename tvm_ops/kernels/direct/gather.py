"""The forward and data contractions by their definition."""

import math
from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.direct.tiling import Blocking, DirectTiling, Window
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
from tvm_ops.kernels.stages.prefetch import after, prefetches
from tvm_ops.kernels.stages.staging import Box, staged
from tvm_ops.kernels.stages.views import View, flatten, unflatten
from tvm_ops.kernels.stages.words import multiply, word_dtype
from tvm_ops.problem.sizes import ceil_div, round_up

Indices = Sequence[Expr]


def source_cell(window: Window, block: Expr, cell: Expr) -> Expr:
    """Where a cell of a block's window lies in the source."""
    sweep, origin = window.sweep, block * window.positions
    if window.unfolded:
        return (
            (origin + cell % window.positions) * sweep.step
            + sweep.first(0)
            + cell // window.positions * sweep.spacing
        )
    if run := window.residue_cells:
        cell = cell % run * sweep.step + cell // run
    return origin * sweep.step + sweep.extremes[0] + cell


def window_cell(window: Window, position: Expr, phase: Expr, tap: Expr) -> Expr:
    """The cell of a block's window that a tap reads."""
    sweep = window.sweep
    if window.unfolded:
        return tap * window.positions + position
    if run := window.residue_cells:
        return tap * sweep.spacing % sweep.step * run + tap * sweep.spacing // sweep.step + position
    return position * sweep.step + sweep.first(phase) + tap * sweep.spacing - sweep.extremes[0]


def at_most(value: Expr, limit: int, reaches: int) -> Expr:
    """Clamps an index that `reaches` that high, if that is past the limit."""
    return value if reaches <= limit else tirx.min(value, limit)


class Patch:
    """The source under a block, for every channel that a task's filters read.

    Across groups each lane needs a source channel of its own, so the patch has a slice for each tile of
    filters and each channel of a group. `where` turns the leading indices into the block, the group, the
    chunk of filters and the first source channel.
    """

    def __init__(
        self,
        tiling: Blocking,
        view: View,
        lead: Sequence[int],
        channels: int,
        planar: bool,
        where: Callable[[Indices], Indices],
    ) -> None:
        self.tiling, self.view, self.where, self.grouped = tiling, view, where, tiling.across == "groups"
        *rows, width = (window.cells for window in tiling.windows)
        if self.grouped:
            self.box = Box(
                lead,
                (tiling.chunk_tiles, channels, *rows),
                width,
                tiling.tile_filters,
                False,
                tiling.lanes,
                slices=2,
            )
            channels *= ceil_div(tiling.chunk_filters, tiling.geometry.target_channels)
        else:
            self.box = Box(lead, rows, width, channels, planar, tiling.vector)
        self.extents = (rows[0], channels, *rows[1:], width)
        self.staged = staged("patch", view, tiling.word, self.box, self.locate)

    def locate(self, lead: Indices, rows: Indices, w: Expr, channel: Expr) -> Indices:
        tiling, (block, group, chunk, first) = self.tiling, self.where(lead)
        n, d, h, w = map(source_cell, tiling.windows, block, (*rows[-3:], w))
        if self.grouped:
            filter_ = chunk * tiling.chunk_filters + rows[0] * tiling.tile_filters + channel
            group, channel = filter_ // tiling.geometry.target_channels, rows[1]
        return n, group * tiling.geometry.source_channels + first + channel, d, h, w

    def prefetch(self, slots: Sequence[int], following: Callable[[Indices], Indices]) -> Tensor:
        """Of the patch whose leading indices are `following` this one's."""

        def start(lead: Indices, _: Expr, rows: Indices) -> Indices:
            return self.locate(following(lead), (0, 0, *rows), 0, 0)

        return prefetches("patch_ahead", self.view, self.box.lead, slots, 1, self.extents, start)

    def read(
        self,
        lead: Indices,
        position: Indices,
        phases: Indices,
        taps: Indices,
        channel: Expr,
        tile: Expr,
        filter_: Expr,
    ) -> Expr:
        *rows, w = map(window_cell, self.tiling.windows, position, phases, taps)
        if self.grouped:
            return self.staged.read(lead, (tile, channel, *rows), w, filter_)
        return self.staged.read(lead, rows, w, channel)


class DirectCompute:
    """The sums are indexed by task, then (phase_d, phase_h, filter tile, position tile, phase_w), then the
    register tile's (row, column, lane)."""

    def __init__(self, tiling: DirectTiling) -> None:
        self.tiling, geometry = tiling, tiling.geometry
        self.sweeps = geometry.sweeps
        kernel, channels = geometry.kernel, tiling.words
        # Weights are packed in the order that the sum reads them.
        inner = (channels, *kernel) if tiling.planar_patch else (*kernel, channels)
        shape = (tiling.groups, tiling.filter_tiles, *inner, tiling.tile_filters)
        self.operands = GatherOperands(tiling.problem, shape, word_dtype(tiling.word))
        self._write_pack()

        self.patch = Patch(
            tiling,
            self.operands.source,
            tiling.tasks,
            geometry.source_channels,
            tiling.planar_patch,
            lambda task: (task[:4], *task[4:], 0),
        )
        # A turned row is read in whole vectors, which may run past the block's last position.
        cells = tiling.units * tiling.width_lanes * self.sweeps[3].phases
        if tiling.turned:
            cells += round_up(tiling.row_cells, tiling.turn_lanes) - tiling.row_cells
        self.position_tiles = ceil_div(cells, tiling.rows * tiling.width_lanes * self.sweeps[3].phases)
        self.outer = (*tiling.tasks, self.sweeps[1].phases, self.sweeps[2].phases)
        tiles = (tiling.chunk_tiles, self.position_tiles, self.sweeps[3].phases)
        self.fetches = (
            [self.patch.prefetch((*self.outer[6:], *tiles), self._next_task)] if tiling.prefetched else []
        )
        shape = (*self.outer, *tiles, tiling.rows, tiling.columns, tiling.lanes)
        self.sums = stage("sums", shape, self._sum, whole=3)
        self.result = self._turned_result() if tiling.turned else stage("result", shape, self._result)

    def _next_task(self, task: Indices) -> Indices:
        """The next to read another patch."""
        tasks = self.tiling.tasks[: 6 if self.patch.grouped else 5]
        return [*unflatten(flatten(task[: len(tasks)], tasks) + 1, tasks), *task[len(tasks) :]]

    def _first_filter(self, chunk: Expr, tile: Expr) -> Expr:
        return (chunk * self.tiling.chunk_tiles + tile) * self.tiling.tile_filters

    def _packed(self, group: Expr, tile: Expr, channel: Expr, taps: Indices, filter_: Expr) -> Expr:
        inner = (channel, *taps) if self.tiling.planar_patch else (*taps, channel)
        return self.operands.packed[(group, tile, *inner, filter_)]

    def _write_pack(self) -> None:
        tiling, geometry = self.tiling, self.tiling.geometry
        # A zero that stands for no term at all must not meet a non-finite weight.
        reports = tiling.padded and not tiling.literal and tiling.problem.sum_dtype != "int32"
        self.status = status_word() if reports else None

        def pack(group: Expr, tile: Expr, channel: Expr, *rest: Expr) -> Expr:
            *taps, column, lane = rest
            filter_ = column * tiling.filter_lanes + lane
            # Filters past the last repeat it. Their sums are never stored.
            last, reaches = tiling.filters - 1, tiling.filter_tiles * tiling.tile_filters - 1
            owner, target = group, at_most(tile * tiling.tile_filters + filter_, last, reaches)
            if tiling.across == "groups":
                owner, target = target // geometry.target_channels, target % geometry.target_channels
            value = self.operands.read_weight(tiling.word, owner, channel, target, taps)
            stored = put(self._packed(group, tile, channel, taps, filter_), value)
            if self.status is None:
                return stored
            halves = (
                [tirx.reinterpret("float32", half) for half in (value, value << 16)]
                if tiling.word.size > 1
                else [value]
            )
            return sum((report_non_finite(self.status, half) for half in halves), stored)

        shape = (tiling.groups, tiling.filter_tiles, tiling.words, *geometry.kernel)
        self.pack = stage("pack", (*shape, tiling.columns, tiling.filter_lanes), pack)

    def _position(self, unit: Expr, lane: Expr) -> list[Expr]:
        """Within the block."""
        n, d, h, w = unflatten(unit, self.tiling.unit_block)
        return [n, d, h, w * self.tiling.lanes + lane if self.tiling.across == "width" else w]

    def _filter(self, column: Expr, lane: Expr) -> Expr:
        """Within the tile."""
        return column if self.tiling.across == "width" else column * self.tiling.lanes + lane

    def _sum(self, *indices: Expr) -> Expr:
        tiling, sweeps = self.tiling, self.sweeps
        task, (phase_d, phase_h, tile, position_tile, phase_w, row, column, lane) = indices[:6], indices[6:]
        group, chunk = task[4:]
        channel = over(tiling.words, "channel")
        taps = [over(sweep.taps, "tap") for sweep in sweeps[1:]]
        phases, all_taps = (0, phase_d, phase_h, phase_w), (0, *taps)
        unit = at_most(
            position_tile * tiling.rows + row, tiling.units - 1, round_up(tiling.units, tiling.rows) - 1
        )
        position, filter_ = self._position(unit, lane), self._filter(column, lane)
        cells = [
            at_most(block * size + at, sweep.positions - 1, blocks * size - 1) * sweep.step
            + sweep.first(phase)
            + tap * sweep.spacing
            for sweep, blocks, size, block, at, phase, tap in zip(
                sweeps, tiling.blocks, tiling.block, task, position, phases, all_taps, strict=False
            )
        ]
        if tiling.staged:
            source = self.patch.read(task, position, phases, all_taps, channel, tile, filter_)
        else:
            source = self.operands.source.cell(
                (cells[0], group * tiling.geometry.source_channels + channel, *cells[1:])
            )
        kernel_taps = [
            sweep.tap(phase, tap) for sweep, phase, tap in zip(sweeps, phases, all_taps, strict=True)
        ]
        weight = self._packed(group, chunk * tiling.chunk_tiles + tile, channel, kernel_taps[1:], filter_)

        needed = [
            position_tile * tiling.rows < tiling.units,
            self._first_filter(chunk, tile) < tiling.filters,
        ]
        for sweep, phase, tap, cell in zip(sweeps, phases, all_taps, cells, strict=True):
            needed += sweep.has_tap(phase, tap)
            if tiling.literal and sweep.padded:
                needed += [cell >= 0, cell < sweep.source]
        axes = [channel, *taps] if tiling.planar_patch else [*taps, channel]
        return te.sum(
            only_if(
                all_of(*needed), after(self.fetches, indices[:11], multiply(tiling.word, source, weight))
            ),
            axes,
        )

    def _finish(
        self, total: Expr, outer: Indices, rows: Indices, cell: Expr, filter_: Expr, valid: Expr
    ) -> Expr:
        """`rows` and `cell` place the sum in its block, and `filter_` in its chunk."""
        tiling, (*block, group, chunk, phase_d, phase_h) = self.tiling, outer
        n, d, h = (
            (first * size + at) * sweep.phases + phase
            for first, size, at, sweep, phase in zip(
                block, tiling.block, rows, self.sweeps, (0, phase_d, phase_h), strict=False
            )
        )
        filter_ = chunk * tiling.chunk_filters + filter_
        at = (n, group * tiling.filters + filter_, d, h, block[3] * tiling.row_cells + cell)
        in_group = filter_ < tiling.filters if tiling.groups > 1 else True
        return self.operands.finish(total, at, all_of(valid, in_group), tiling.streamed)

    def _result(self, *indices: Expr) -> Expr:
        tiling, (tile, position_tile, phase_w, row, column, lane) = self.tiling, indices[8:]
        unit = position_tile * tiling.rows + row
        *rows, w = self._position(unit, lane)
        filter_ = tile * tiling.tile_filters + self._filter(column, lane)
        cell = w * self.sweeps[3].phases + phase_w
        return self._finish(self.sums[indices], indices[:8], rows, cell, filter_, unit < tiling.units)

    def _turned_result(self) -> Expr:
        tiling, phases = self.tiling, self.sweeps[3].phases
        by_filter = tiling.across == "width"

        def gather(*indices: Expr) -> Expr:
            filter_, position, phase = indices[8:] if by_filter else (indices[-1], *indices[8:10])
            unit, within = position // tiling.width_lanes, filter_ % tiling.tile_filters
            lane = position % tiling.lanes if by_filter else within % tiling.lanes
            tile = (filter_ // tiling.tile_filters, unit // tiling.rows, phase, unit % tiling.rows)
            return self.sums[(*indices[:8], *tile, within // tiling.filter_lanes, lane)]

        def ordered(position: Expr, phase: Expr, filter_: Expr) -> Indices:
            return (filter_, position, phase) if by_filter else (position, phase, filter_)

        extents = ordered(
            self.position_tiles * tiling.rows * tiling.width_lanes, phases, tiling.chunk_filters
        )
        block = stage("block", (*self.outer, *extents), gather, whole=3)

        def result(*indices: Expr) -> Expr:
            *rows, w, filter_ = indices[8:]
            cell = flatten(rows, tiling.block[:3]) * tiling.row_cells + w
            total = block[(*indices[:8], *ordered(cell // phases, cell % phases, filter_))]
            return self._finish(total, indices[:8], rows, w, filter_, w < tiling.row_cells)

        row = round_up(tiling.row_cells, tiling.turn_lanes)
        return stage("result", (*self.outer, *tiling.block[:3], row, tiling.chunk_filters), result)

    @property
    def channel_lanes(self) -> int:
        """Of a result that is turned from rows to channels."""
        filters, vector = self.tiling.chunk_filters, self.tiling.vector
        return filters if filters < vector else math.gcd(filters, vector)
