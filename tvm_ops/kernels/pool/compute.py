"""Pooling and its gradients, as reductions over one group of axes after another."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from tvm_ops.kernels.pool.out_of_window import flag_out_of_window
from tvm_ops.kernels.pool.reducers import divisor, divisor_factors, maximum, occupied
from tvm_ops.kernels.stages.axes import flatten
from tvm_ops.kernels.stages.elementary import power
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.fields import Box, Field, Point, Reduction, Term, TileStages, blend, moved, summed
from tvm_ops.kernels.tiled.tiling import MAX_PHASES, SPATIAL, W
from tvm_ops.kernels.tiled.windows import Adaptive, Covering, Sliding, Window, forward_windows, transposed
from tvm_ops.problem.pool import Pool, Pooling
from tvm_ops.problem.sizes import Extent, divides, is_open, surely

Groups = Sequence[Sequence[int]]
_LONGEST_SUM = 1024  # terms whose running float32 sum stays well within the promised error


@dataclass(frozen=True)
class PoolStages:
    """`groups` lists the spatial axes in order, as each stage reduces them."""

    problem: Pooling
    tiles: TileStages
    groups: Groups

    @property
    def windows(self) -> tuple[Window, ...]:
        return forward_windows(self.problem, lowered)

    @property
    def dtype(self) -> str:
        return "float64" if self.problem.x_dtype == "float64" else "float32"

    @property
    def index_dtype(self) -> str:
        return "int32" if surely(math.prod(self.problem.sizes[0]), 2**31 - 2) else "int64"

    @property
    def exponent(self) -> float:
        assert isinstance(self.problem, Pool) and self.problem.power
        return self.problem.power

    def write(self) -> None:
        views = [View.of(operand) for operand in (*self.problem.inputs, *self.problem.outputs)]
        (self._backward if self.problem.backward else self._forward)(*views)

    def _forward(self, x: View, y: View, indices: View | None = None) -> None:
        tiles = self.tiles
        box = tiles.result_box(self.windows[tiles.tiling.lane_axis].period)
        if self.problem.kind == "max":
            best, where = self._maxima(x, box, indices is not None)

            def write(point: Point) -> Expr:
                written = tiles.write(y, point, best(point))
                return written + tiles.write(indices, point, where(point)) if indices else written

            return tiles.finish(box, write)
        total = self._totals(x, box)
        if self.problem.kind == "lp":
            return tiles.finish(box, lambda p: tiles.write(y, p, power(total(p), 1 / self.exponent)))
        return tiles.finish(
            box, lambda p: tiles.write(y, p, total(p) / divisor(self.problem, p[1:], self.dtype))
        )

    def _backward(self, grad_y: View, *others: View) -> None:
        """`others` are the indices or x, if the problem has them, and grad_x."""
        tiles, windows = self.tiles, transposed(self.windows)
        box = tiles.result_box(windows[tiles.tiling.lane_axis].period)
        gather: dict[str, Callable[..., Field]] = {
            "max": self._max_gradient,
            "avg": self._avg_gradient,
            "lp": self._lp_gradient,
        }
        gradient = gather[self.problem.kind](box, tiles.reader(grad_y, self.dtype), *others[:-1])
        return tiles.finish(box, lambda point: tiles.write(others[-1], point, gradient(point)))

    def check_indices(self) -> None:
        """Marks any index that lies outside its window."""
        sizes, indices = self.problem.sizes[0], View.of(self.problem.inputs[1])

        def check(point: Point) -> Expr:
            given = indices.cell((self.tiles.task.item, *point))
            flat = given.astype("u" + self.index_dtype)
            plane, row = (_divided(flat, cells) for cells in (sizes[1] * sizes[2], sizes[2]))
            height, width = (index(size).astype(flat.ty.dtype) for size in sizes[1:])
            cells = (plane, row - plane * height, flat - row * width)
            right = [given >= 0, given < index(math.prod(sizes))]
            for window, at, cell in zip(self.windows[1:], point[1:], cells, strict=True):
                offset = cell.astype(self.index_dtype) - index(window.cell(at, 0)).astype(self.index_dtype)
                right.append(offset >= 0)
                if isinstance(window, Sliding):
                    right += [offset < window.axis.reach, offset % window.axis.dilation < 1]
                elif isinstance(window, Adaptive):
                    right.append(offset < index(window.length(at)).astype(self.index_dtype))
            inside = self.tiles.lane_inside(point, self.problem.y.shape[1:])
            outside = te.if_then_else(inside, tirx.Not(all_of(*right)), False)
            return flag_out_of_window(all_of(*occupied(self.problem, point[1:]), outside))

        self.tiles.finish(self.tiles.result_box(), check)

    def _boxes(self, box: Box, windows: Sequence[Window]) -> list[Box]:
        """What each group's stage covers, so that the last covers `box`."""
        boxes = [box]
        for axes in reversed(self.groups[1:]):
            boxes.insert(0, self.tiles.source_box(boxes[0], windows, axes))
        return boxes

    def _sum(self, box: Box, windows: Sequence[Window], axes: Sequence[int], term: Term) -> Field:
        last = windows[W]
        if (
            self.tiles.tiling.lane_axis in axes
            and isinstance(last, Covering)
            and 1 < last.period <= MAX_PHASES
            and divides(last.period, box.extents[W])
        ):
            return self._sum_by_phases(box, windows, axes, term, last)
        dtype = (
            self.dtype if surely(math.prod(windows[axis].taps for axis in axes), _LONGEST_SUM) else "float64"
        )
        widened = summed(windows, axes, lambda point, source: term(point, source).astype(dtype), dtype)
        total = self.tiles.reduce("sum", box, widened)
        return lambda point: total(point).astype(self.dtype)

    def _sum_by_phases(
        self, box: Box, windows: Sequence[Window], axes: Sequence[int], term: Term, last: Covering
    ) -> Field:
        """Each phase of a stride gathers from contiguous cells, so only the interleaving shuffles lanes."""
        stride, zero = last.period, tirx.const(0, self.dtype)
        extents = (*box.extents[:W], box.extents[W] // stride)

        origin = moved(box.origin, W, box.origin[W] // stride)

        def phase_term(residue: int, point: Point, source: Point) -> Expr:
            return term(moved(point, W, point[W] * stride + residue), source)

        thinned, phases = Box(box.volume, extents, origin, self.tiles.tiling.width(extents[W])), {}
        for residue in range(stride):
            if window := last.phase(residue):
                total = self._sum(
                    thinned, (*windows[:W], window), axes, functools.partial(phase_term, residue)
                )
                phases[residue] = self.tiles.stage("phase", thinned, total)

        def interleaved(point: Point) -> Expr:
            value = zero
            for residue, phase in phases.items():
                own = phase(moved(point, W, point[W] // stride))
                value = tirx.Select(tirx.EQ(point[W] % stride, index(residue)), own, value)
            return value

        return interleaved

    def _sums(self, box: Box, windows: Sequence[Window], values: Field) -> Field:
        for axes, part in zip(self.groups, self._boxes(box, windows), strict=True):
            values = self._sum(part, windows, axes, _at_source(values))
            if part is not box:
                values = self.tiles.stage("sums", part, values)
        return values

    def _cells(self, x: View, fill: float = 0) -> Field:
        """Prefetches pay where a load is a whole vector, and not a few lanes of one."""
        is_dense = W not in self.groups[0] or self.windows[W].step <= 2
        return (self.tiles.fetching_reader if is_dense else self.tiles.reader)(x, self.dtype, fill)

    def _totals(self, x: View, box: Box) -> Field:
        values = self._cells(x)
        if self.problem.kind == "avg":
            return self._sums(box, self.windows, values)
        return self._sums(box, self.windows, lambda point: power(tirx.abs(values(point)), self.exponent))

    def _maxima(self, x: View, box: Box, locate: bool) -> tuple[Field, Field]:
        """Each window's maximum and, if `locate`, its index.

        The index is the least rank among the cells that are not below the maximum. A cell's rank is its
        index, or minus one minus that for a NaN, so the order in which axes are reduced does not matter.
        """
        tiles, windows, nowhere = self.tiles, self.windows, tirx.max_value(self.index_dtype)
        values, cells = self._cells(x, -math.inf), tiles.reader(x, self.dtype, -math.inf)

        def cell_rank(point: Point) -> Expr:
            rank = tirx.Select(tirx.isnan(cells(point)), ~self._flat(point), self._flat(point))
            return blend(tiles.lane_inside(point, self.problem.x.shape[1:]), rank, nowhere)

        def candidate(values: Field, ranks: Field, best: Field, point: Point, source: Point) -> Expr:
            return tirx.Select(values(source) < best(point), nowhere, ranks(source))

        ranks: Field = cell_rank
        for axes, part in zip(self.groups, self._boxes(box, windows), strict=True):
            lowest = tirx.const(-math.inf, self.dtype)
            best = tiles.reduce("max", part, Reduction(maximum, lowest, windows, axes, _at_source(values)))
            best = best if part is box else tiles.stage("maxima", part, best)
            if locate:
                term = functools.partial(candidate, cells if axes is self.groups[0] else values, ranks, best)
                ranks = tiles.reduce("rank", part, Reduction(te.min, nowhere, windows, axes, term))
                ranks = ranks if part is box else tiles.stage("ranks", part, ranks)
            values = best

        def position(point: Point) -> Expr:
            rank = ranks(point)
            return tirx.Select(rank < nowhere, tirx.Max(rank, ~rank), tirx.const(-1, self.index_dtype))

        return values, position

    def _flat(self, point: Point) -> Expr:
        return index(flatten(point[1:], self.problem.sizes[0])).astype(self.index_dtype)

    def _avg_gradient(self, box: Box, grad_y: Field) -> Field:
        windows, counts = transposed(self.windows), divisor_factors(self.problem, [index(0)] * 3)
        if all(isinstance(count, int) for count in counts):
            total = self._sums(box, windows, grad_y)
            return lambda point: total(point) * tirx.const(1 / math.prod(counts), self.dtype)
        covering = self._covering(box)
        shares = self.tiles.stage(
            "shares", covering, lambda point: grad_y(point) / divisor(self.problem, point[1:], self.dtype)
        )
        return self._sums(box, windows, shares)

    def _lp_gradient(self, box: Box, grad_y: Field, x: View) -> Field:
        tiles, windows, zero = self.tiles, transposed(self.windows), tirx.const(0, self.dtype)
        covering = self._covering(box)
        total, cells = self._totals(x, covering), tiles.reader(x, self.dtype)

        def share(point: Point) -> Expr:
            scaled = grad_y(point) * power(total(point), 1 / self.exponent - 1)
            scaled = tirx.Select(tirx.EQ(total(point), zero), zero, scaled)
            return blend(tiles.lane_inside(point, covering.volume), scaled, zero)

        shares = self._sums(box, windows, tiles.stage("shares", covering, share))

        def gradient(point: Point) -> Expr:
            cell = cells(point)
            sign = tirx.Select(cell < zero, zero - 1, tirx.Select(zero < cell, zero + 1, cell))
            slope = cell if self.exponent == 2 else sign * power(tirx.abs(cell), self.exponent - 1)
            return tirx.Select(tirx.EQ(cell, zero), zero, slope * shares(point))

        return gradient

    def _covering(self, box: Box) -> Box:
        return self.tiles.source_box(box, transposed(self.windows), SPATIAL)

    def _max_gradient(self, box: Box, grad_y: Field, saved: View) -> Field:
        tiles, covering = self.tiles, self._covering(box)
        if self.problem.indices:
            found = tiles.reader(saved, self.index_dtype)
        else:
            found = self._maxima(saved, covering, locate=True)[1]
        # Lanes outside y hold a gradient of zero, so their indices do not matter.
        where, grads = tiles.stage("where", covering, found), tiles.stage("grads", covering, grad_y)

        def term(point: Point, source: Point) -> Expr:
            # Unsigned, because TVM widens a comparison of signed integers to 64 bits.
            pair = (tirx.reinterpret("u" + self.index_dtype, at) for at in (where(source), self._flat(point)))
            return tirx.Select(tirx.EQ(*pair), grads(source), tirx.const(0, self.dtype))

        return self._sum(box, transposed(self.windows), SPATIAL, term)


def _at_source(values: Field) -> Term:
    return lambda _, source: values(source)


def _divided(flat: Expr, cells: Extent) -> Expr:
    """Vectors have no integer division, and by an open size LLVM cannot turn it into a product."""
    dtype = flat.ty.dtype
    if not is_open(cells) or dtype.bits == 64:
        return flat // index(cells).astype(dtype)
    # Exact, since float64 has twenty bits to spare. An index with its top bit set is out of range anyway.
    whole = (flat & 0x7FFFFFFF).astype("int32").astype("float64") + 0.5
    return (whole * (tirx.const(1, "float64") / index(cells).astype("float64"))).astype("int32").astype(dtype)
