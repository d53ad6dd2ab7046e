"""The weights contraction, in strips."""

from tvm import tirx

from tvm_ops.kernels.conv.collection import Collection
from tvm_ops.kernels.stages.axes import At, Coordinates, Stage, stage
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if
from tvm_ops.kernels.stages.prefetch import after, prefetch_runs
from tvm_ops.kernels.strips.rows import Rows, start_of, turned
from tvm_ops.kernels.strips.tiling import GradientStrips


class StripGradient:
    """For each block and register tile: `sums` over the block's lines of `grads` and `rows`, into `total`."""

    def __init__(self, tiling: GradientStrips) -> None:
        self.tiling = tiling
        self.collection = collection = Collection(
            tiling.problem, tiling.machine, tiling.geometry, tiling.split
        )
        self.blocks = Coordinates.of(collection.blocks, 2, collection.block_number, tiling.blocks)
        outer = collection.blocks | {"vector": tiling.vectors}
        tiles = outer | {"tap_d": tiling.depth.taps, "row_tile": tiling.height.taps // tiling.rows}
        lines = {"line": tiling.bands}
        self.grads = Rows(
            "grads", tiling, collection.y, outer, tiles | lines, tiling.positions, self._first_position,
            lambda at: start_of(collection.y, self._line(at)), self._has_line,
        )  # fmt: skip
        self.rows = Rows(
            "cells", tiling, collection.x, outer, tiles | lines | {"row": tiling.rows}, tiling.cells,
            self._first_cell, lambda at: start_of(collection.x, self._source_row(at)), self._has_row,
        )  # fmt: skip
        self.fetches = self._fetches(tiles | lines) if tiling.prefetched else []
        tile = {"row": tiling.rows, "tap_w": tiling.width.taps, "turn": tiling.turns, "lane": tiling.lanes}
        steps = lines | {"position": tiling.positions}
        self.sums = stage("sums", tiles | tile, self._term, steps, whole_from="row")
        self.total = collection.round_total(self.sums)
        collection.collect(self._round_sum)

    def _line(self, at: At, later: int = 0) -> list[Expr]:
        item, band, plane, _ = self.blocks(at, later)
        return [item, plane, band * self.tiling.bands + at.line]

    def _first_position(self, at: At, later: int = 0) -> Expr:
        return self.blocks(at, later)[3] * self.tiling.positions

    def _first_cell(self, at: At) -> Expr:
        return self.tiling.width.source_cell(self._first_position(at), 0)

    def _source_row(self, at: At) -> list[Expr]:
        tiling, (item, plane, line) = self.tiling, self._line(at)
        tap_h = at.row_tile * tiling.rows + at.row
        return [item, tiling.depth.source_cell(plane, at.tap_d), tiling.height.source_cell(line, tap_h)]

    def _has_line(self, at: At) -> Expr:
        tiling, (_, plane, line) = self.tiling, self._line(at)
        d = tiling.depth.source_cell(plane, at.tap_d)
        return all_of(
            self.collection.block_number(at) < lowered(tiling.split.blocks),
            *(d >= 0, d < lowered(tiling.depth.source), line < lowered(tiling.height.target)),
        )

    def _has_row(self, at: At) -> Expr:
        h = self._source_row(at)[2]
        return all_of(self._has_line(at), h >= 0, h < lowered(self.tiling.height.source))

    def _term(self, at: At) -> Expr:
        width = self.tiling.width
        x = self.rows.cells(at, cell=at.position * width.step + at.tap_w * width.spacing)
        y = self.grads.cells(at, cell=at.position, lane=turned(at.lane, at.turn, self.tiling.turns))
        return only_if(self._has_row(at), after(self.fetches, at, x * y))

    def _round_sum(self, at: At) -> Expr:
        rows, turns = self.tiling.rows, self.tiling.turns
        turn, lane = (at.lane - at.source_channel) % turns, at.lane // turns * turns + at.source_channel
        return self.total(at, row_tile=at.tap_h // rows, row=at.tap_h % rows, turn=turn, lane=lane)

    def _fetches(self, outer: dict[str, int]) -> list[Stage]:
        """What the next block is the first to read, a line beside each of this one's in its first tile."""
        depth, height, width = self.tiling.depth, self.tiling.height, self.tiling.width

        def source(at: At) -> list[Expr]:
            item, plane, line = self._line(at, later=1)
            d = plane * depth.step + depth.extremes[1] - at.piece // new_rows
            h = line * height.step + height.extremes[1] - at.piece % new_rows
            return [item, d, h, self._first_position(at, later=1) * width.step + width.extremes[1]]

        def grad(at: At) -> list[Expr]:
            return [*self._line(at, later=1), self._first_position(at, later=1)]

        def is_due(at: At) -> Expr:
            """With the middle tap, which no plane lacks."""
            return tirx.EQ(at.tap_d * outer["row_tile"] + at.row_tile, index(middle))

        middle = depth.taps // 2 * outer["row_tile"]
        new_planes, new_rows = min(depth.step, depth.taps), min(height.step, height.taps)
        positions, collection = self.tiling.positions, self.collection
        return [
            prefetch_runs(collection.x, outer, new_planes * new_rows, positions * width.step, source, is_due),
            prefetch_runs(collection.y, outer, 1, positions, grad, is_due),
        ]
