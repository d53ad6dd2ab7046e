"""Works out the error of a task's results from the scales that it used, and holds it to both promises.

Rounding to integers is uncorrelated, so the variances of a tile's products add up through the squares of A. A
tile whose error may pass a window's bound goes to the guard. If the layer's error passes its share of the
result, as it does where terms cancel, all results are summed term by term.
"""

import functools
import math
import operator
from collections.abc import Sequence

from tvm import te, tirx

from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.stages.axes import At, Stage, Task, chosen, each, flatten, memory, own_memory, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.magnitudes import is_not_finite, magnitude
from tvm_ops.kernels.stages.markers import Expr, all_of, also_put, at_most, index, lowered, only_if, put
from tvm_ops.kernels.winograd.domain import Runs
from tvm_ops.kernels.winograd.guard import Guard
from tvm_ops.kernels.winograd.separable import separable
from tvm_ops.kernels.winograd_half.quantize import single, sum_of_squares
from tvm_ops.kernels.winograd_half.tiling import HalfTiling
from tvm_ops.kernels.winograd_half.weights import MEAN, VARIANCE_GAIN, WIDE, WORST, HalfWeights, wide
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.conv import HALF_RMS_BOUND, WINDOW_BOUND
from tvm_ops.problem.sizes import opaque, round_up

_DEVIATIONS = 5.0  # that the worst filter's error has room for, at the worst cell of a tile
_FAR = 1 << 20  # cells, more than any tile has


def _if_finite(value: Expr) -> Expr:
    return tirx.Select(is_not_finite(value), wide(0), value)


class ZeroGuard(Guard):
    """Its `largest` only tells whether a tile is all zeros, which takes a third of the instructions."""

    def seeing(self, at: At, cells: Sequence[Expr], is_due: Expr, value: Expr) -> Expr:
        bits = functools.reduce(operator.or_, (tirx.reinterpret("int32", cell) for cell in cells))
        return also_put(
            self._seen(at), self._seen(at) | magnitude(tirx.reinterpret("float32", bits)), is_due, value
        )


class TileErrors:
    """Lanes hold the rows of a register tile. `squares` is the source's sum of squares at each point."""

    def __init__(self, tiling: HalfTiling, task: Task, runs: Runs, weights: HalfWeights) -> None:
        self.tiling, self._runs = tiling, runs
        self.lanes = lanes_for(tiling.rows, tiling.source_lanes)
        row_tiles, rows = {"row_tile": tiling.row_tiles}, {"channel": round_up(tiling.rows, self.lanes)}
        written = {"channel": round_up(tiling.rows, tiling.source_lanes)}
        self.squares = own_memory("squares", row_tiles | each("point", tiling.points) | written, "float32")

        def of_products(at: At) -> Expr:
            at = at.moved(**each("point", at.each("cell")), group=task.group)
            return self.squares(at) * weights.variance(at, at.measure)

        matrices, outer = [transform.a**2 for transform in tiling.transforms], row_tiles | {"measure": 2}
        self.separable = separable(
            "variances", matrices, (0, 1, 2), of_products, outer, rows["channel"], self.lanes
        )
        cells = self.separable.cells
        self.variances = stage("variances", outer | cells | rows, self.separable.read)
        self.room = stage("room", row_tiles | {"axis": 3} | rows, self._room)

        def of_cell(at: At, measure: int) -> Expr:
            places = enumerate(zip(at.each("cell"), tiling.transforms, strict=True))
            inside = [
                (cell * transform.spread).astype("int32") < self.room(at, axis=axis)
                for axis, (cell, transform) in places
            ]
            return tirx.Select(all_of(*inside), self.variances(at, measure=measure), single(0))

        self.worst = stage(
            "worst", row_tiles | rows, lambda at: magnitude(of_cell(at, WORST)), cells, reducer=te.max
        )
        self.total = stage("total", row_tiles | rows, lambda at: of_cell(at, MEAN), cells)

        def both(at: At) -> Expr:
            deviation = tirx.sqrt(tirx.reinterpret("float32", self.worst(at)))
            value = chosen(at.measure, [deviation, self.total(at)])
            return only_if(runs.holds(at, at.row_tile * tiling.rows), value)

        self.by_row = stage("by_row", outer | rows, both)
        self._slots = {"run": tiling.runs, "tile": tiling.run}
        self.of_tiles = own_memory("errors", self._slots, "float32")

    def _room(self, at: At) -> Expr:
        """The cells from a tile's first to the target's end."""
        tiling = self.tiling
        reaches = tiling.row_tiles * tiling.rows + self.lanes
        slot = at_most(at.row_tile * tiling.rows + at.channel, tiling.block_tiles - 1, reaches)
        within = tiling.within_run(slot % tiling.run, 0, source=False)
        _, *first = self._runs.cell(At(run=slot // tiling.run, **each("cell", (0, 0, within))), source=False)
        ends = map(lowered, tiling.geometry.target.shape[2:])
        room = chosen(at.axis, [end - cell for end, cell in zip(ends, first, strict=True)])
        return tirx.min(room, index(_FAR)).astype("int32")

    def size_of(self, at: At, seen: Stage) -> Expr:
        """For the guard: the largest magnitude of a tile whose error in float32 would be as great."""

        def size(at: At) -> Expr:
            slot, rows = at.run * self.tiling.run + at.tile, self.tiling.rows
            deviation, variance = (
                self.by_row(row_tile=slot // rows, channel=slot % rows, measure=measure)
                for measure in (WORST, MEAN)
            )
            window = deviation * single(_DEVIATIONS / WINDOW_BOUND / math.sqrt(VARIANCE_GAIN))
            found = tirx.max(magnitude(window * Finding.RATIO.number.astype("float32")), 1)
            # Zeros are exact, whatever scale they were given.
            is_zero = seen(at, channel=0) < 1
            counted = tirx.Select(is_zero, single(0), variance)
            return also_put(self.of_tiles(at), counted, True, tirx.Select(is_zero, 0, found))

        self.sizes = stage("sizes", self._slots, size)
        return self.sizes(at)


class LayerError:
    """Each task sums the squares of its errors and of its results, and `launch` compares their totals.

    Squares that are not finite are left out. The guard sums their tiles, and the others are still judged.
    """

    def __init__(
        self, tiling: HalfTiling, task: Task, runs: Runs, operands: GatherOperands, weights: HalfWeights,
        tiles: TileErrors,
    ) -> None:  # fmt: skip
        filters, epilogue = {"filter": tiling.pass_filters}, tiling.problem.epilogue
        first = task.chunk * lowered(tiling.pass_filters)
        moments = operands.moments
        self._squares = own_memory("results", filters, "float32")
        self.cleared = stage("uncounted", filters, lambda at: put(self._squares(at), single(0)))

        def exists(at: At) -> Expr:
            return first + at.filter < index(tiling.filters)

        def bias(at: At) -> Expr:
            channel = task.group * lowered(tiling.filters) + first + at.filter
            return te.if_then_else(exists(at), operands.bias(channel, "float32"), single(0))

        # A normalisation takes the bias out again.
        is_biased = epilogue.bias_dtype and not epilogue.has_moments and not epilogue.scaled
        self.biases = stage("biases", filters, bias) if is_biased else None

        def of_filter(at: At) -> Expr:
            size = weights.size(task, first + at.filter).astype(WIDE)
            channel = task.group * lowered(tiling.filters) + first + at.filter
            squares = moments.squares(channel) if moments else self._squares(at).astype(WIDE)
            return only_if(exists(at), chosen(at.term, [size * size, _if_finite(squares)]))

        def of_tile(at: At) -> Expr:
            error = _if_finite(tiles.of_tiles(at).astype(WIDE))
            return only_if(runs.holds(at, at.run * tiling.run + at.tile), error)

        by_filter = stage("by_filter", {"term": 2}, of_filter, filters)
        by_tile = stage("tile_errors", {}, of_tile, tiles.of_tiles.axes)
        count, number = math.prod(task.grid.values()), flatten(list(task.values()), list(task.grid.values()))
        shared = memory("squared", {"task": count, "term": 2}, WIDE)

        def write(at: At) -> Expr:
            error = by_tile() * by_filter(term=0) * wide(1 / VARIANCE_GAIN)
            return put(shared(at, task=number), chosen(at.term, [error, by_filter(term=1)]))

        self.stored = stage("stored", {"term": 2}, write)

        tasks = {"task": opaque(count)[0]}  # so that kernels share the launch
        totals = stage("totals", {"term": 2}, memory(shared.name, tasks | {"term": 2}, WIDE), tasks)

        def judge(_: At) -> Expr:
            return Finding.ALL_TERMS.note(totals(term=0) > totals(term=1) * wide(HALF_RMS_BOUND**2))

        self.launch = Launch(Task(), stage("result", {}, judge), unless=Finding.ALL_TERMS.holds)

    def counting(self, filter_: Expr, sums: Sequence[tuple[Expr, Expr]], is_due: Expr, value: Expr) -> Expr:
        """`value`, whose statement also counts a few sums, each with whether it is the target's."""
        biased = (
            (total + self.biases(filter=filter_) if self.biases else total, inside) for total, inside in sums
        )
        squares = sum_of_squares(*(tirx.Select(inside, total, single(0)) for total, inside in biased))
        cell = self._squares(filter=filter_)
        return also_put(cell, cell + squares, is_due, value)
