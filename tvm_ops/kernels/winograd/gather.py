"""The forward and data contractions by Winograd's algorithm: transform, multiply, transform back."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvm_ops.kernels.conv.moments import Moments
from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.stages.axes import At, Axes, Stage, Task, each, flatten, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch, Overlay
from tvm_ops.kernels.stages.markers import (
    Expr,
    all_of,
    at_most,
    following,
    index,
    lowered,
    only_if,
    with_producers,
)
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.kernels.stages.packing import exact_quotient
from tvm_ops.kernels.stages.prefetch import prefetch_stage
from tvm_ops.kernels.winograd.domain import Runs, transformed
from tvm_ops.kernels.winograd.guard import Guard
from tvm_ops.kernels.winograd.separable import separable
from tvm_ops.kernels.winograd.term_by_term import TermByTerm
from tvm_ops.kernels.winograd.tiling import WinogradTiling, for_scattered_stores
from tvm_ops.kernels.winograd.weights import PackedWeights
from tvm_ops.machine.table import LINE_BYTES, lanes_for
from tvm_ops.problem.sizes import ceil_div, divides, is_open, larger, round_up

_WEIGHT_PREFETCH_BYTES = 4096  # at the least: about the latency of memory


class WinogradGather:
    """One task: `source`, and then for each pass over its filters `sums`, `products`, `output`, `result`."""

    guard_type = Guard
    by_tile: Stage
    by_cell: Stage | None = None
    term_by_term: TermByTerm | None = None

    def __init__(self, tiling: WinogradTiling) -> None:
        self.tiling, self.task = tiling, Task(**tiling.grid)
        task, channels = self.task, tiling.geometry.source_channels
        machine = for_scattered_stores(tiling.machine)
        self.operands = GatherOperands(
            tiling.problem, machine, tiling.streamed, self._moments(), tiling.phased
        )
        self.weights = self._packed_weights()
        self.runs = Runs(tiling, {}, lambda _: task.block, task.item)
        self.view = self.operands.source_in(tiling.word)
        # Integers are exact.
        self.guard = guard = (
            self.guard_type(tiling, self.operands, task, self.runs) if tiling.word.size == 1 else None
        )
        first, watch = task.group * lowered(channels), guard.seeing if guard else None
        self.source = transformed(
            "source", self.runs, self.view, True, first, channels, tiling.row_step, watch, self._stored_point
        )

        passes, points = {"filter_pass": tiling.passes}, each("point", tiling.points)
        self.fetches = self._prefetch_volumes(passes, points) if tiling.fetches_blocks else []
        self._multiply(passes | points, {"filter_tile": tiling.pass_tiles, "row_tile": tiling.row_tiles})
        block = {"slot": tiling.row_tiles * tiling.rows, "filter": tiling.pass_filters}
        self.products = stage("products", passes | points | block, self._product, whole_from="point_d")

        self.line, lanes = tiling.line(tiling.pass_filters)
        if not divides(lanes, tiling.pass_filters):
            self.line = lanes = tiling.lanes
        lines = passes | {"run": tiling.runs, "line": tiling.pass_filters // self.line}
        tiles, matrices = lines | {"tile": tiling.run}, [transform.a for transform in tiling.transforms]
        self.output = separable("output", matrices, (0, 1, 2), self._point, tiles, self.line, lanes)
        self.output = self.output.holding("output_held", tiles, self.line, self._sum)
        if tiling.geometry.target.planar:
            self.result = self._turned_result(lines)
        else:
            self.result = stage("result", tiles | self.output.cells | {"channel": self.line}, self._result)
        results, unless = [self.result], None
        if guard:
            results, unless = self._guarded_results(guard), Finding.ALL_TERMS.holds
            self.term_by_term = TermByTerm(tiling, guard.doubts)
        overlay = self._overlay() if tiling.overlaid else None
        self.launch = self.operands.launch(task, *results, overlay=overlay, unless=unless)

    @property
    def launches(self) -> list[Launch]:
        return self.operands.around(self.launch, self.term_by_term.launch if self.term_by_term else None)

    def _packed_weights(self) -> Any:
        return PackedWeights(self.tiling, self.operands)

    def _stored_point(self, channel: Expr, value: Expr) -> Expr:
        return value

    def _multiply(self, points: Axes, register_tiles: Axes) -> None:
        """Makes `sums`, and the `weight_fetch` that goes with its steps."""
        tiling, line = self.tiling, self.source.points.axes["channel"]
        self._words = (
            {"line": tiling.words // line, "word": line} if is_open(tiling.words) else {"word": tiling.words}
        )
        outer, steps = points | register_tiles, each("fold", tiling.folds) | self._words
        self.weight_fetch = self._prefetch_weights(outer, steps)
        fetches = [self.weight_fetch, *self.fetches]
        self.sums = micro_kernel(outer, tiling, steps, tiling.word, self._factors, fetches)

    def _guarded_results(self, guard: Guard) -> list[Stage]:
        guard.judge(lambda _, largest: following(self.source.points, largest))
        return [guard.cleared, guard.verdict, self.result]

    def _overlay(self) -> Overlay:
        tiling, rows = self.tiling, list(self.source.separable.cells.values())
        firsts = [range(0, count, folds) for count, folds in zip(rows, tiling.folds, strict=True)]
        first_read = [flatten(first, rows) for first in itertools.product(*firsts)]
        return Overlay(self.source.points, self.products, math.prod(rows), first_read)

    def _pass(self, at: At) -> Expr:
        """Its number among those of all the tasks that share the block."""
        return self.task.chunk * self.tiling.passes + at.filter_pass

    def _first_filter(self, at: At) -> Expr:
        return self._pass(at) * lowered(self.tiling.pass_filters)

    def _weight(self, at: At, within: Sequence[Expr]) -> Expr:
        """`within` is a place in the panel of the register tile's filters."""
        return self.weights.cell(at.moved(group=self.task.group), self._pass(at), at.filter_tile, within)

    def _source_word(self, at: At, row: Expr, word: Expr) -> Expr:
        """Of a row of a register tile, at a point and a fold."""
        tiling = self.tiling
        places = zip(at.each("point"), tiling.folds, at.each("fold"), strict=True)
        slot = at.row_tile * tiling.rows + row
        if tiling.row_step == tiling.rows:  # or else rows past the block's end are skipped
            slot = at_most(slot, tiling.block_tiles - 1, tiling.row_tiles * tiling.rows - 1)
        return self.source.read(at, [point * count + fold for point, count, fold in places], slot, word)

    def _is_needed(self, at: At) -> list[Expr]:
        """Whether a register tile has any filters and any tiles."""
        tiling = self.tiling
        first_filter = self._first_filter(at) + at.filter_tile * tiling.tile_filters
        return [
            with_producers(first_filter < lowered(tiling.filters)),
            self.runs.holds(at, at.row_tile * tiling.rows),
        ]

    def _factors(self, at: At) -> Factors:
        word = flatten([at[axis] for axis in self._words], list(self._words.values()))
        weight = self._weight(at, (*at.each("fold"), word, at.column * self.tiling.lanes + at.lane))
        needed = [*self._is_needed(at), self._has_row(at)]
        return Factors(self._source_word(at, at.row, word), weight, needed)

    def _has_row(self, at: At) -> Expr:
        tiling, step = self.tiling, self.tiling.row_step
        if step == tiling.rows:
            return True
        end = tirx.min(self.runs.filled(at), index(tiling.block_tiles))
        return tirx.Or(at.row < step, at.row_tile * tiling.rows + step < end)

    def _in_registers(self, at: At) -> At:
        """Where a product's slot and filter lie among the register tiles."""
        tiling, vector = self.tiling, at.filter // self.tiling.lanes
        return at.moved(
            row_tile=at.slot // tiling.rows, row=at.slot % tiling.rows, filter_tile=vector // tiling.columns,
            column=vector % tiling.columns, lane=at.filter % tiling.lanes,
        )  # fmt: skip

    def _product(self, at: At) -> Expr:
        return self.sums(self._in_registers(at))

    def _point(self, at: At) -> Expr:
        slot, filter_ = at.run * self.tiling.run + at.tile, at.line * self.line + at.channel
        return self.products(at, **each("point", at.each("cell")), slot=slot, filter=filter_)

    def _target_cell(self, at: At) -> tuple[list[Expr], Expr]:
        """Of a cell of a run, and whether it is the target's."""
        tiling, (n, *cell) = self.tiling, self.runs.cell(at, source=False)
        first = self._first_filter(at) + at.line * self.line
        place = [n, self.task.group * lowered(tiling.filters) + (filter_ := first + at.channel), *cell]
        if is_open(tiling.filters):  # in whole lines
            n_end, _, *ends = map(lowered, tiling.geometry.target.shape)
            tests = map(operator.lt, (first, n, *cell), (lowered(tiling.filters), n_end, *ends))
            return place, all_of(*tests)
        in_group = filter_ < tiling.filters if tiling.geometry.groups > 1 else True
        return place, all_of(in_group, self.operands.target.inside(place))

    def _finish(self, total: Expr, at: At, valid: Expr = True) -> Expr:
        place, inside = self._target_cell(at)
        if self.tiling.word.size > 1:  # the weights were scaled to keep them whole
            scale = math.prod(transform.denominator for transform in self.tiling.transforms)
            total = exact_quotient(total, scale)
        return self.operands.finish(total, place, all_of(valid, inside))

    def _in_run(self, at: At) -> At:
        return at.moved(cell_w=self.tiling.within_run(at.tile, at.cell_w, source=False))

    def _has_tile(self, at: At) -> Expr:
        return self.runs.holds(at, at.run * self.tiling.run + at.tile)

    def _sum(self, at: At) -> Expr:
        """Of a cell of a tile."""
        return self.output.read(at)

    def _watched(self, at: At, value: Expr) -> Expr:
        """`value`, the body of the one statement that reads each cell of `output`."""
        return value

    def _line_of(self, at: At) -> tuple[list[tuple[At, Expr]], Expr]:
        """The cells that are in registers with this one, each with whether it is the target's, and whether
        this is their first."""
        axis, cells = list(self.output.cells.items())[self.output.axes[-1]]
        line = (at.moved(**{axis: cell}) for cell in range(cells))
        return [(cell, self._target_cell(self._in_run(cell))[1]) for cell in line], at[axis] < 1

    def _result(self, at: At) -> Expr:
        written = self._watched(at, self._finish(self.output.read(at), self._in_run(at)))
        written = only_if(self._has_tile(at), written)
        if not self.operands.moments:
            return written
        # A line is added up in its registers, when its first cell is written.
        line, is_first = self._line_of(at)
        sums, channel = (
            [(self.output.read(cell), inside) for cell, inside in line],
            self._target_cell(at)[0][1],
        )
        return written + self.operands.moments.added(channel, sums, all_of(is_first, line[0][1]))

    def _turned_result(self, lines: dict[str, int]) -> Stage:
        """For NCDHW: a run's results are kept by tile, then by cell, and written in vectors along W."""
        tiling, (depth, height, outputs) = self.tiling, self.output.cells.values()
        spread, cells, channel = tiling.run_spread, tiling.run * outputs, {"channel": self.line}
        rows = lines | {"cell_d": depth, "cell_h": height}
        self.turn_lanes = lanes_for(cells, tiling.vector)

        def cell_of_tile(at: At) -> Expr:
            at = at.moved(tile=at.tile_group * spread + at.phase)
            return only_if(self._has_tile(at), self._watched(at, self.output.read(at)))

        tiles = {"tile_group": tiling.run // spread, "cell_w": outputs, "phase": spread}
        self.by_tile = stage("by_tile", rows | tiles | channel, cell_of_tile, whole_from="cell_d")

        def cell_of_row(at: At) -> Expr:
            w = at.cell_w
            value = self.by_tile(
                at, tile_group=w // (outputs * spread), cell_w=w // spread % outputs, phase=w % spread
            )
            return only_if(all_of(w < cells, is_filled(at, 1)), value)

        def is_filled(at: At, step: int) -> Expr:
            first = at.cell_w // step * step
            return with_producers(first < self.runs.filled(at) * outputs) if tiling.ends_with_row else True

        def result(at: At) -> Expr:
            return only_if(is_filled(at, self.turn_lanes), self._finish(by_cell(at), at, at.cell_w < cells))

        axes = rows | {"cell_w": round_up(cells, self.turn_lanes)} | channel
        self.by_cell = by_cell = stage("by_cell", axes, cell_of_row, whole_from="cell_w")
        return stage("result", axes, result)

    def _moments(self) -> Moments | None:
        tiling, task = self.tiling, self.task
        if not tiling.problem.epilogue.has_moments:
            return None
        count, start = tiling.passes * tiling.pass_filters, task.group * lowered(tiling.filters)
        first, end = start + task.chunk * lowered(count), start + lowered(tiling.filters)
        own = (task.item, task.block, first, count, end)
        return Moments(tiling.problem, tiling.blocks, *own, tiling.lanes)

    def _prefetch_volumes(self, passes: dict[str, int], points: dict[str, int]) -> list[Stage]:
        """The next block's source, and this pass's target unless that is streamed."""
        tiling, group, channels = self.tiling, self.task.group, self.tiling.geometry.source_channels
        fetches = self.runs.prefetches(
            self.view, True, {}, passes | points, channels, lambda _: group * lowered(channels)
        )
        if self.operands.streamed is True:
            return fetches

        def first_filter(at: At) -> Expr:
            return group * lowered(tiling.filters) + self._first_filter(at)

        # Open channels are fetched in whole rows, which a task that shares them must leave alone.
        owns_rows = index(tiling.chunks) < 2 if is_open(tiling.filters) else True

        return fetches + self.runs.prefetches(
            self.operands.target,
            False,
            passes,
            points,
            tiling.pass_filters,
            first_filter,
            following=False,
            wanted=all_of(self.operands.cached, owns_rows),
        )

    def _prefetch_weights(self, register_tiles: dict[str, int], steps: dict[str, int]) -> Stage:
        """Row tiles share a panel, so memory would idle during all but the first. Instead each step of each
        fetches its share of a later panel."""
        tiling, line = self.tiling, LINE_BYTES // self.tiling.item_bytes
        share = ceil_div(tiling.tile_filters, tiling.row_tiles)
        panel = math.prod(self.weights.panel)
        distance = larger(panel, _WEIGHT_PREFETCH_BYTES // tiling.item_bytes)

        def fetch(at: At) -> tuple[Expr, Expr]:
            step = flatten([at.row_tile, *(at[axis] for axis in steps)], [tiling.row_tiles, *steps.values()])
            offset = lowered(distance) + step * lowered(share) + at.piece_line * line
            if tiling.is_derived:  # other tasks' panels lie between this point's and the next's
                others = index((tiling.filter_tiles - tiling.pass_tiles) * panel)
                offset += (at.filter_tile >= index(tiling.pass_tiles - 1)).astype("int64") * others
            return self._weight(at, (0, 0, 0, 0, offset)), True

        lines = 1 if is_open(share) else ceil_div(share, line)
        axes = register_tiles | steps | {"piece": 1, "piece_line": lines}
        return prefetch_stage(self.weights.packed, axes, fetch)
