"""Sums, by the definition, the results that Winograd's algorithm cannot answer for."""

from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import Sweep, geometry_of
from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.conv.sharing import LINE_CHANNELS, generalized, is_plain
from tvm_ops.kernels.stages.axes import At, Stage, Task, chosen, each, memory, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch, proceeding
from tvm_ops.kernels.stages.magnitudes import bits_type, largest_lane, magnitude, magnitude_of
from tvm_ops.kernels.stages.markers import (
    Expr,
    all_of,
    at_most,
    index,
    lowered,
    only_if,
    quotient,
    with_producers,
)
from tvm_ops.kernels.stages.views import decode
from tvm_ops.kernels.winograd.guard import is_near_enough
from tvm_ops.kernels.winograd.tiling import WinogradTiling
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.sizes import capped, ceil_div, opaque, round_up, usual

_BOX_EDGE = 4  # positions
_MOST_ROWS = 12  # sums in registers, which AVX2 too has room for
# What a tile needs, by its worst window.
_NOTHING, _ZEROS, _SUMS = 0, 1, 2


def _box_edge(sweep: Sweep) -> int:
    return capped(_BOX_EDGE if max(sweep.step, sweep.phases) <= 2 else 1, sweep.positions)


class TermByTerm:
    """A task takes a box of positions that meets a tile in doubt: its `patch`, each result's `window`, and
    what it `needs`.

    Windows of zeros only have their sums set to zero. If another fails, all get the `total` over the taps of
    their `sums` over the channels. Neither the plan nor whole vectors of channels enter its code, so that
    kernels share it.
    """

    def __init__(self, tiling: WinogradTiling, doubts: Stage) -> None:
        problem = tiling.problem
        if is_plain(problem):
            problem = generalized(problem, LINE_CHANNELS, LINE_CHANNELS)
        self.operands, self._dtype = GatherOperands(problem, tiling.machine, False, None), problem.sum_dtype
        self._geometry = geometry = geometry_of(problem)
        self._sweeps, self._filters = (sweeps := geometry.sweeps[1:]), geometry.target_channels
        counts = self._counts = list(map(_box_edge, sweeps))
        boxes = [
            ceil_div(s.positions, count * s.spread) * s.spread
            for s, count in zip(sweeps, counts, strict=True)
        ]
        self.task = Task(group=geometry.groups, **each("box", [problem.batch, *boxes]))
        phases, positions = each("phase", [sweep.phases for sweep in sweeps]), each("position", counts)
        taps, channels = each("tap", [sweep.taps for sweep in sweeps]), geometry.source_channels

        edges = (t.outputs // sweep.phases for t, sweep in zip(tiling.transforms, sweeps, strict=True))
        hidden = opaque(*edges, *(transform.tiles for transform in tiling.transforms))
        self._edges, self._tiles = hidden[:3], hidden[3:]
        tiles = {"group": geometry.groups} | each("tile", [problem.batch, *self._tiles])
        self._doubts = memory(doubts.name, tiles, bits_type(self._dtype))
        self.owners = stage("owners", {"position": max(counts), "axis": 3}, self._owner)
        worst = stage("worst", {}, self._doubt, positions, reducer=te.max)
        self.band = max(rows for rows in range(1, _MOST_ROWS // counts[2] + 1) if counts[1] % rows == 0)

        self.lanes = lanes_for(usual(channels), tiling.vector)
        cells = [
            (count - 1) * sweep.step + (sweep.extremes[1] - sweep.extremes[0]) // sweep.spread + 1
            for count, sweep in zip(counts, sweeps, strict=True)
        ]
        self.patch = stage(
            "patch", each("cell", cells) | {"channel": round_up(channels, self.lanes)}, self._cell
        )
        results, over = (
            phases | positions | {"lane": self.lanes},
            taps | {"vector": ceil_div(channels, self.lanes)},
        )
        self.by_lane = stage("by_lane", results, self._magnitude, over, reducer=te.max)
        self.window = stage("window", results, lambda at: largest_lane(self.by_lane(at)), whole_from="lane")
        self.needs = stage("needs", {}, self._need, phases | positions, reducer=te.max)
        self._is_summed = tirx.Or(Finding.ALL_TERMS.holds, self.needs() >= _SUMS)

        self._filter_lanes = lanes = lanes_for(usual(self._filters), tiling.vector)
        outer, lane = {"vector": ceil_div(self._filters, lanes)} | phases, {"lane": lanes}
        self.weights = stage("weights", outer | taps | {"channel": channels} | lane, self._weight)
        self.sums = stage("sums", outer | taps | positions | lane, self._product, {"channel": channels})
        self.total = stage("total", outer | positions | lane, self._term, taps)
        self.result = stage("result", outer | positions | lane, self._result)
        self.launch = Launch(
            self.task,
            proceeding("doubted", tirx.Or(Finding.ALL_TERMS.holds, worst() > 0)),
            proceeding("failed", tirx.Or(Finding.ALL_TERMS.holds, self.needs() > _NOTHING)),
            self.result,
            when=tirx.Or(Finding.ALL_TERMS.holds, Finding.SOME_TERMS.holds),
        )

    def _firsts(self) -> list[Expr]:
        places = zip(self._sweeps, self._counts, self.task.each("box")[1:], strict=True)
        return [sweep.first_of_tile(box, count) for sweep, count, box in places]

    def _owner(self, at: At) -> Expr:
        """The number of the tile that holds a position, along an axis."""
        places = zip(self._sweeps, self._firsts(), self._edges, self._tiles, strict=True)
        tiles = [
            tirx.min(
                quotient(first // sweep.spread + at.position, index(edge)) * sweep.spread
                + first % sweep.spread,
                index(count - 1),
            )
            for sweep, first, edge, count in places
        ]
        return chosen(at.axis, tiles)

    def _doubt(self, at: At) -> Expr:
        tile = [
            self.owners(position=position, axis=axis) for axis, position in enumerate(at.each("position"))
        ]
        return self._doubts(each("tile", [self.task.box_n, *tile]), group=self.task.group)

    def _in_source(self, cells: list[Expr], channel: Expr = 0) -> list[Expr]:
        """The (n, c, d, h, w) of a cell of the patch."""
        places = zip(self._sweeps, self._firsts(), cells, strict=True)
        cells = [
            first * sweep.step + sweep.extremes[0] + cell * sweep.spread for sweep, first, cell in places
        ]
        return [self.task.box_n, channel, *cells]

    def _in_target(self, at: At, channel: Expr = 0) -> list[Expr]:
        places = zip(self._sweeps, self._firsts(), at.each("position"), at.each("phase"), strict=True)
        cells = [
            (first + position * sweep.spread) * sweep.phases + phase
            for sweep, first, position, phase in places
        ]
        return [self.task.box_n, channel, *cells]

    def _tapped(self, at: At) -> list[Expr]:
        """The cell of the patch that a tap of a result reads."""
        places = zip(self._sweeps, at.each("position"), at.each("phase"), at.each("tap"), strict=True)
        return [
            position * sweep.step
            + (sweep.first(phase) + tap * sweep.spacing - sweep.extremes[0]) // sweep.spread
            for sweep, position, phase, tap in places
        ]

    def _has_tap(self, at: At) -> Expr:
        places = zip(self._sweeps, at.each("phase"), at.each("tap"), strict=True)
        return all_of(*(test for sweep, phase, tap in places for test in sweep.has_tap(phase, tap)))

    def _cell(self, at: At) -> Expr:
        view, channels = self.operands.source.whole, lowered(self._geometry.source_channels)
        valid = all_of(view.inside(self._in_source(at.each("cell"))), at.channel < channels)
        return view.read(
            self._in_source(at.each("cell"), self.task.group * channels + at.channel), self._dtype, valid
        )

    def _magnitude(self, at: At) -> Expr:
        value = self.patch(each("cell", self._tapped(at)), channel=at.vector * self.lanes + at.lane)
        return only_if(self._has_tap(at), magnitude(value))

    def _is_zero(self, at: At) -> Expr:
        return self.window(at, lane=0) <= magnitude_of(0, self._dtype)

    def _need(self, at: At) -> Expr:
        passes = is_near_enough(self.window(at, lane=0), self._doubt(at), self._dtype)
        need = tirx.Select(self._is_zero(at), _ZEROS, tirx.Select(passes, _NOTHING, _SUMS))
        return only_if(self.operands.target.inside(self._in_target(at)), need)

    def _weight(self, at: At) -> Expr:
        lanes, places = self._filter_lanes, zip(self._sweeps, at.each("phase"), at.each("tap"), strict=True)
        taps = [sweep.tap(phase, tap) for sweep, phase, tap in places]
        reaches = round_up(self._filters, lanes) - 1
        filter_ = at_most(at.vector * lanes + at.lane, self._filters - 1, reaches)
        offset = self._geometry.weight_offset(self.task.group, at.channel, filter_, taps, lowered)
        weight = decode(self.operands.weight(offset=offset), self.operands.problem.weight_dtype, self._dtype)
        return only_if(self._has_tap(at), weight)

    def _product(self, at: At) -> Expr:
        value = self.patch(each("cell", self._tapped(at)), channel=at.channel)
        return only_if(self._has_tap(at), value * self.weights(at))

    def _term(self, at: At) -> Expr:
        """Padding adds none, whatever the weight."""
        inside = self.operands.source.whole.inside(self._in_source(self._tapped(at)))
        needed = all_of(with_producers(self._is_summed), self._has_tap(at), inside)
        return only_if(needed, self.sums(at))

    def _result(self, at: At) -> Expr:
        filters, filter_ = lowered(self._filters), at.vector * self._filter_lanes + at.lane
        place = self._in_target(at, self.task.group * filters + filter_)
        valid = all_of(self.operands.target.inside(self._in_target(at)), filter_ < filters)
        written = self.operands.finish(self.total(at), place, valid, may_stream=False)
        return only_if(tirx.Or(self._is_summed, self._is_zero(at)), written)
