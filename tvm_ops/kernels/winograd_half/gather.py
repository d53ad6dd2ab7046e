"""The forward and data contractions, with each point's source quantised just before its products."""

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Axes, Stage, chosen, each, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, also_put, index, only_if
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.kernels.stages.prefetch import prefetch_stage
from tvm_ops.kernels.winograd.gather import WinogradGather
from tvm_ops.kernels.winograd.guard import Guard
from tvm_ops.kernels.winograd_half.errors import LayerError, TileErrors, ZeroGuard
from tvm_ops.kernels.winograd_half.quantize import (
    LEAST_SQUARES,
    lane_sums,
    paired_lanes,
    rounded,
    single,
    sum_of_squares,
)
from tvm_ops.kernels.winograd_half.tiling import PAIR, SOURCE_NORM, HalfTiling
from tvm_ops.kernels.winograd_half.weights import HalfWeights
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import ceil_div, divides


class HalfGather(WinogradGather):
    """At each point a block has `scales`, their `inverses` and `pairs`. A register tile has the integer
    `sums` of a span, and their `total`."""

    guard_type = ZeroGuard
    tiling: HalfTiling
    weights: HalfWeights

    @property
    def launches(self) -> list[Launch]:
        launches = super().launches
        launches.insert(launches.index(self.launch) + 1, self.layer_error.launch)
        return launches

    def _packed_weights(self) -> HalfWeights:
        return HalfWeights(self.tiling, self.operands)

    def _stored_point(self, channel: Expr, value: Expr) -> Expr:
        return value * self.weights.factor(self.task, channel)

    def _multiply(self, points: Axes, register_tiles: Axes) -> None:
        tiling, lanes = self.tiling, self.tiling.source_lanes
        self.tile_errors = TileErrors(tiling, self.task, self.runs, self.weights)
        self.layer_error = LayerError(
            tiling, self.task, self.runs, self.operands, self.weights, self.tile_errors
        )
        spans = each("fold", tiling.folds) | {"span": tiling.spans}
        of_span = points | {"row_tile": tiling.row_tiles} | spans
        rows = of_span | {"vector": ceil_div(tiling.rows, lanes), "lane": lanes}
        self.scales = stage("scales", rows, self._scale, whole_from="row_tile")
        self.inverses = stage("inverses", rows, self._inverse, whole_from="row_tile")
        words = {"row": tiling.rows, "vector": tiling.span // PAIR.size // lanes, "lane": lanes}
        self.pairs = stage("pairs", of_span | words, self._pair, whole_from="row_tile")

        outer = points | register_tiles
        steps = {"word": tiling.span // PAIR.size if tiling.spans != 1 else tiling.pairs}
        self.weight_fetch = self._prefetch_weights(outer, spans | steps)
        self.scale_fetch = self._prefetch_scales(outer | spans)
        fetches = [self.weight_fetch, self.scale_fetch, *self.fetches]
        self.sums = micro_kernel(outer | spans, tiling, steps, PAIR, self._factors, fetches)
        tile = {"row": tiling.rows, "column": tiling.columns, "lane": tiling.lanes}
        self.total = stage("span_total", outer | tile, self._term, spans, whole_from="row")

    def _prefetch_scales(self, spans: Axes) -> Stage:
        """Those of the next point's weights, which lie apart from the panels."""
        tiling, line = self.tiling, LINE_BYTES // self.tiling.item_bytes

        def fetch(at: At) -> tuple[Expr, Expr]:
            filter_ = self._first_filter(at) + at.filter_tile * tiling.tile_filters + at.piece_line * line
            return self.weights.scale_cell(at.moved(**self.task, point_w=at.point_w + 1), filter_), True

        lines = {"piece": 1, "piece_line": ceil_div(tiling.tile_filters, line)}
        return prefetch_stage(self.scales, spans | lines, fetch)

    def _has_row_tile(self, at: At) -> Expr:
        return self.runs.holds(at, at.row_tile * self.tiling.rows)

    def _source_vector(self, at: At, row: Expr, vector: Expr) -> Expr:
        """Of a span. It is zero past the last."""
        tiling, axes = self.tiling, self.source.points.axes
        first = at.span * tiling.span + vector * tiling.source_lanes
        value, stored = self._source_word(at, row, first + at.lane), axes["line"] * axes["channel"]
        return (
            value
            if divides(tiling.span, stored)
            else te.if_then_else(first < index(stored), value, single(0))
        )

    def _scale(self, at: At) -> Expr:
        tiling, lanes = self.tiling, self.tiling.source_lanes
        by_lane = [
            sum_of_squares(*(self._source_vector(at, row, vector) for vector in range(tiling.span // lanes)))
            for row in range(tiling.rows)
        ]
        sums = [lane_sums(*by_lane[row : row + lanes]) for row in range(0, tiling.rows, lanes)]
        squares = chosen(at.vector, sums) + single(LEAST_SQUARES)
        return only_if(self._has_row_tile(at), tirx.sqrt(squares) * single(1 / SOURCE_NORM))

    def _inverse(self, at: At) -> Expr:
        """Also adds the span's squares to the point's."""
        scale = self.scales(at)
        cell = self.tile_errors.squares(at, channel=at.vector * self.tiling.source_lanes + at.lane)
        earlier = tirx.Select(at.span + sum(at.each("fold")) > 0, cell, single(0))
        squares = earlier + sum_of_squares(scale * single(SOURCE_NORM))
        return only_if(self._has_row_tile(at), also_put(cell, squares, True, single(1) / scale))

    def _of_row(self, vectors: Stage, at: At) -> Expr:
        lanes = self.tiling.source_lanes
        return vectors(at, vector=at.row // lanes, lane=at.row % lanes)

    def _pair(self, at: At) -> Expr:
        vectors = (self._source_vector(at, at.row, at.vector * PAIR.size + part) for part in range(PAIR.size))
        inverse = self._of_row(self.inverses, at)
        return only_if(self._has_row_tile(at), paired_lanes(*(rounded(each, inverse) for each in vectors)))

    def _factors(self, at: At) -> Factors:
        tiling, lanes = self.tiling, self.tiling.source_lanes
        pair = at.span * (tiling.span // PAIR.size) + at.word
        weight = self._weight(at, (*at.each("fold"), pair, at.column * tiling.lanes + at.lane))
        source = self.pairs(at, vector=at.word // lanes, lane=at.word % lanes)
        return Factors(source, weight, [tiling.has_pair(pair)])

    def _term(self, at: At) -> Expr:
        tiling = self.tiling
        filter_ = self._first_filter(at) + at.filter_tile * tiling.tile_filters + at.column * tiling.lanes
        scale = self.weights.scale(at.moved(**self.task), filter_ + at.lane)
        term = self.sums(at).astype("float32") * scale * self._of_row(self.scales, at)
        return only_if(all_of(*self._is_needed(at)), term)

    def _product(self, at: At) -> Expr:
        return self.total(self._in_registers(at))

    def _filter_of(self, at: At) -> Expr:
        """Among the task's."""
        return at.line * self.line + at.channel

    def _sum(self, at: At) -> Expr:
        return super()._sum(at) * self.weights.size(self.task, self._first_filter(at) + self._filter_of(at))

    def _watched(self, at: At, value: Expr) -> Expr:
        if self.operands.moments:
            return value
        line, is_first = self._line_of(at)
        sums = [(self.output.read(cell), inside) for cell, inside in line]
        return self.layer_error.counting(self._filter_of(at), sums, is_first, value)

    def _guarded_results(self, guard: Guard) -> list[Stage]:
        guard.judge(lambda at, _: self.tile_errors.size_of(at, guard.largest))
        return [guard.cleared, self.layer_error.cleared, self.result, guard.verdict, self.layer_error.stored]
