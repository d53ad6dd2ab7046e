"""The forward and data contractions, in strips."""

import math

from tvm import tirx

from tvm_ops.kernels.conv.moments import Moments
from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.conv.term_by_term import Borders
from tvm_ops.kernels.stages.axes import At, Stage, Task, each, flatten, memory, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import (
    Expr,
    all_of,
    at_most,
    index,
    lowered,
    only_if,
    outgrows,
    put,
    with_producers,
)
from tvm_ops.kernels.stages.packing import multiply
from tvm_ops.kernels.stages.prefetch import after, prefetch_runs
from tvm_ops.kernels.strips.rows import Rows, channel_of, start_of, turned
from tvm_ops.kernels.strips.tiling import GatherStrips


class StripGather:
    """For each register tile: `sums` over the source's `rows`, their `totals` over turns, and `result`."""

    def __init__(self, tiling: GatherStrips) -> None:
        self.tiling, self.task = tiling, Task(**tiling.grid)
        self.operands = GatherOperands(tiling.problem, tiling.machine, tiling.streamed, self._moments())
        # A zero that stands for no term at all must not meet a non-finite weight.
        has_zeros = tiling.width.padded and tiling.problem.sum_dtype != "int32"
        self.borders = Borders(self.operands) if has_zeros else None
        weights = each("tap", tiling.geometry.kernel) | {"turn": tiling.turns, "lane": tiling.lanes}
        self.packed = memory("packed", {"vector": tiling.vectors} | weights, tiling.problem.sum_dtype)
        self.packing = self._packing(weights)

        tiles = {"band": tiling.bands, "strip": tiling.strips, "vector": tiling.vectors}
        rows = {"tap_d": tiling.depth.taps, "row": tiling.source_rows}
        self.starts = stage("starts", {"band": tiling.bands} | rows, self._start, whole_from="tap_d")
        self.rows = Rows(
            "cells", tiling, self.operands.source, tiles, rows, tiling.cells, self._first_cell,
            self.starts, self._has_row,
        )  # fmt: skip
        self.fetches = self._fetches(tiles) if tiling.prefetched else []
        tile = {"line": tiling.lines, "target": tiling.targets, "lane": tiling.lanes}
        steps = rows | {"tap_w": tiling.width.taps}
        self.sums = stage("sums", tiles | {"turn": tiling.turns} | tile, self._term, steps, whole_from="turn")
        self.totals = stage("totals", tiles | tile, self._total, whole_from="line")
        self.result = stage("result", tiles | tile, self._result)
        self.launch = self.operands.launch(self.task, self.result)

    def _packing(self, axes: dict[str, int]) -> Launch:
        tiling, task = self.tiling, Task(vector=self.tiling.vectors)

        def pack(at: At) -> Expr:
            channel = at_most(
                channel_of(tiling, at.moved(**task)), tiling.channels - 1, tiling.vectors * tiling.lanes - 1
            )
            source, target = channel % tiling.turns, (channel + at.turn) % tiling.turns
            value = self.operands.read_weight(
                tiling.word, channel // tiling.turns, source, target, at.each("tap")
            )
            # An integer is multiplied as a pair of 16-bit halves, whose upper product must vanish.
            stored = put(self.packed(at, **task), value & 0xFFFF if tiling.product.size > 1 else value)
            return stored + Finding.SOME_TERMS.note_unless_finite(value) if self.borders else stored

        return Launch(task, stage("pack", axes, pack))

    def _first_line(self, at: At) -> Expr:
        return (self.task.block_h * lowered(self.tiling.bands) + at.band) * self.tiling.lines

    def _first_position(self, at: At) -> Expr:
        return (self.task.block_w * lowered(self.tiling.strips) + at.strip) * self.tiling.positions

    def _first_cell(self, at: At) -> Expr:
        return self._first_position(at) * self.tiling.width.step + self.tiling.width.extremes[0]

    def _starts_inside(self, at: At) -> list[Expr]:
        return [
            self._first_line(at) < lowered(self.tiling.height.target),
            self._first_position(at) < lowered(self.tiling.width.positions),
        ]

    def _source_row(self, at: At) -> list[Expr]:
        depth, height, line = self.tiling.depth, self.tiling.height, self._first_line(at)
        if self.tiling.lines > 1:
            row = line * height.step + height.extremes[0] + at.row
        else:
            row = height.source_cell(line, at.row)
        return [self.task.item, depth.source_cell(self.task.plane, at.tap_d), row]

    def _start(self, at: At) -> Expr:
        """Of a source row, or negative if there is none. All the tiles of a band look it up."""
        depth, height, (_, d, h) = self.tiling.depth, self.tiling.height, (row := self._source_row(at))
        exists = all_of(
            *depth.has_tap(self.task.plane % depth.phases, at.tap_d),
            *height.has_tap(self._first_line(at) % height.phases, at.row),
            *(d >= 0, d < lowered(depth.source), h >= 0, h < lowered(height.source)),
        )
        return tirx.Select(exists, start_of(self.operands.source, row), index(-1))

    def _has_row(self, at: At) -> Expr:
        return self.starts(at) >= 0

    def _term(self, at: At) -> Expr:
        depth, height, width = self.tiling.depth, self.tiling.height, self.tiling.width
        tap_h, needed = at.row, width.has_tap(at.target % width.phases, at.tap_w)
        if self.tiling.lines > 1:
            tap_h = (at.row + height.extremes[0] - height.source_cell(at.line, 0)) * height.spacing
            needed += [tap_h >= 0, tap_h < height.taps]
        weight = self.packed(
            at,
            tap_d=depth.tap(self.task.plane % depth.phases, at.tap_d),
            tap_h=height.tap(self._first_line(at) % height.phases, tap_h),
            tap_w=width.tap(at.target % width.phases, at.tap_w),
        )
        source = self.rows.cells(at, cell=width.source_cell(at.target, at.tap_w) - width.extremes[0])
        return only_if(all_of(self._has_row(at), *needed), multiply(self.tiling.product, source, weight))

    def _total(self, at: At) -> Expr:
        turns = self.tiling.turns
        terms = [self.sums(at, turn=turn, lane=turned(at.lane, turns - turn, turns)) for turn in range(turns)]
        return after(self.fetches, at, sum(terms[1:], terms[0]))

    def _target_cell(self, at: At) -> list[Expr]:
        tiling, first = self.tiling, self._first_position(at) * self.tiling.width.phases
        line = self._first_line(at) + at.line
        return [self.task.item, channel_of(tiling, at), self.task.plane, line, first + at.target]

    def _result(self, at: At) -> Expr:
        tiling, operands, place = self.tiling, self.operands, self._target_cell(at)
        written = operands.finish(self.totals(at), place, operands.target.inside(place))
        if operands.moments:
            # The whole register tile is added up there, when its first cell is written.
            tile = [at.moved(line=h, target=w) for h in range(tiling.lines) for w in range(tiling.targets)]
            sums = [(self.totals(cell), operands.target.inside(self._target_cell(cell))) for cell in tile]
            is_first = all_of(at.line < 1, at.target < 1)
            is_new = all_of(place[1] >= at.vector * tiling.lanes, place[1] < lowered(tiling.channels))
            written += operands.moments.added(place[1], sums, all_of(is_first, is_new))
        return only_if(all_of(*map(with_producers, self._starts_inside(at))), written)

    def _fetches(self, tiles: dict[str, int]) -> list[Stage]:
        """What the same strip of the next band is the first to read, and what it writes."""
        tiling, task, operands = self.tiling, self.task, self.operands
        depth, height, width = tiling.depth, tiling.height, tiling.width

        def following(at: At) -> tuple[Expr, Expr]:
            """The last band is followed by the first of the next plane."""
            is_last = (at.band + 1 >= index(tiling.bands)).astype("int64")
            return task.plane + is_last, self._first_line(at.moved(band=(at.band + 1) * (1 - is_last)))

        def source(at: At) -> list[Expr]:
            plane, line = following(at)
            d = plane // depth.phases * depth.step + depth.extremes[1] - at.piece // new_rows
            h = (line + tiling.lines - 1) // height.phases * height.step + height.extremes[1]
            return [task.item, d, h - at.piece % new_rows, self._first_position(at) * width.step]

        def target(at: At) -> list[Expr]:
            plane, line = following(at)
            return [task.item, plane, line + at.piece, self._first_position(at) * width.phases]

        # From a cache, the hardware fetches fast enough.
        is_far = outgrows(tiling.problem.nbytes, tiling.machine.last_level_bytes // 2)
        new_planes, new_rows = min(depth.step, depth.taps), tiling.lines * min(height.step, height.taps)
        rows, cells = new_planes * new_rows, tiling.positions * width.step
        fetches = [prefetch_runs(operands.source, tiles, rows, cells, source, lambda _: is_far)]
        if operands.streamed is not True:
            is_due = all_of(is_far, operands.cached)
            fetches.append(
                prefetch_runs(operands.target, tiles, tiling.lines, tiling.targets, target, lambda _: is_due)
            )
        return fetches

    def _moments(self) -> Moments | None:
        tiling, task = self.tiling, self.task
        if not tiling.problem.epilogue.has_moments:
            return None
        _, *axes = tiling.grid
        counts = [tiling.grid[axis] for axis in axes]
        block = flatten([task[axis] for axis in axes], counts)
        channels = (0, tiling.channels, tiling.channels)
        return Moments(tiling.problem, math.prod(counts), task.item, block, *channels, tiling.lanes)
