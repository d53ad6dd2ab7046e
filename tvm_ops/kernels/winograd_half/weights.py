"""Weights in Winograd's domain as pairs of 16-bit integers, with what undoes their scaling.

Channels are equalised first: a channel's weights are divided by their norm, and its source is multiplied by
it. Large values that meet tiny weights then take no digits from the others. Each filter is divided by the sum
of its magnitudes, so that products are in the unit of a window's bound.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.stages.axes import At, Task, chosen, each, flatten, memory, stage, unflatten
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, also_put, index, lowered, only_if, put
from tvm_ops.kernels.winograd.limits import Limits
from tvm_ops.kernels.winograd.separable import separable
from tvm_ops.kernels.winograd.weights import Taps
from tvm_ops.kernels.winograd_half.quantize import LEAST_SQUARES, paired, rounded, single, sum_of_squares
from tvm_ops.kernels.winograd_half.tiling import PAIR, ROUNDING_VARIANCE, SOURCE_NORM, WEIGHT_NORM, HalfTiling
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import Extent, divides, round_up

WIDE = "float64"
# Powers of two that keep squares within float32, for a source of 1e-19 to 1e10. The guard has the rest.
_SOURCE_GAIN, VARIANCE_GAIN = 2.0**16, 2.0**88
_LEAST_SHARE = 2.0**-60  # of a channel's squares in the largest, as far as equalising goes
# Equal channels would be rounded alike, and their errors add up. So each factor is varied by up to a
# sixteenth, in steps of the golden ratio.
_DITHER_STEP, _DITHER_PERIOD, _DITHER = 633, 1024, 1 / 16
WORST, MEAN = 0, 1  # the measures of a variance, over the filters


def wide(value: float) -> Expr:
    return tirx.const(value, WIDE)


def _bits(value: Expr) -> Expr:
    return tirx.reinterpret("int32", value.astype("float32"))


class HalfWeights:
    """A group's part of `packed` has some tables of float32, and then the panels of each pass and point.

    | Table | Holds |
    | factors | What each channel of the source is multiplied by |
    | sizes | The sum of each filter's magnitudes, which its results are multiplied by |
    | variances | Of a point's products, over the source's sum of squares there |
    | scales | What an integer weight stands for, at each point and span of each filter |
    """

    def __init__(self, tiling: HalfTiling, operands: GatherOperands) -> None:
        self.tiling, groups, line = tiling, tiling.geometry.groups, LINE_BYTES // tiling.item_bytes
        self.panel = (*tiling.folds, tiling.pairs, tiling.tile_filters)
        self._passes = (
            (1, tiling.filter_tiles) if tiling.is_derived else (tiling.all_passes, tiling.pass_tiles)
        )
        self._filters, points = tiling.filter_tiles * tiling.tile_filters, math.prod(tiling.points)
        self._spans = each("fold", tiling.folds) | {"span": tiling.spans}
        self._pitch = round_up(self._passes[1] * math.prod(self.panel), line)
        lengths = {
            "factors": tiling.spans * tiling.span,
            "sizes": self._filters,
            "variances": 2 * points,
            "scales": points * math.prod(self._spans.values()) * self._filters,
            "panels": self._passes[0] * points * self._pitch,
        }
        *starts, end = itertools.accumulate((round_up(each, line) for each in lengths.values()), initial=0)
        self._starts: dict[str, Extent] = dict(zip(lengths, starts, strict=True))
        self.packed = memory("packed", {"group": groups, "offset": end}, "int32")
        whole_lines = divides(line, tiling.tile_filters)
        nbytes = groups * end * tiling.item_bytes
        self._streamed = whole_lines and lowered(nbytes) > tiling.machine.last_level_bytes

        self._sweeps = geometry_of(tiling.problem).sweeps[1:]
        self._phases = each("phase", [sweep.phases for sweep in self._sweeps])
        self._phase_sizes = memory(
            "phase_sizes", {"group": groups} | self._phases | {"filter": self._filters}, "float32"
        )
        # Gathering twice is faster than keeping the taps, which would go through memory.
        self.taps, self.span_taps = Taps(tiling, operands), Taps(tiling, operands, tiling.span)
        self.limits = Limits(tiling, self.taps.task, self.taps.stage)
        self.summing, self.equalizing = self._summing(), self._equalizing()
        self.quantizing, self.measuring = self._quantizing(), self._measuring()
        self.launches = [self.summing, self.limits.launch, self.equalizing, self.quantizing, self.measuring]

    def _entry(self, table: str, at: At, offset: Expr) -> Expr:
        return self.packed(at, offset=lowered(self._starts[table]) + offset)

    def _point(self, at: At) -> Expr:
        return flatten(at.each("point"), self.tiling.points)

    def scale_cell(self, at: At, filter_: Expr) -> Expr:
        places = (self._point(at), *(at[axis] for axis in self._spans), filter_)
        return self._entry("scales", at, flatten(places, (1, *self._spans.values(), self._filters)))

    def _variance_cell(self, at: At, measure: Expr) -> Expr:
        return self._entry("variances", at, self._point(at) * 2 + measure)

    def factor(self, at: At, channel: Expr) -> Expr:
        """Like the others, of the `group` of `at`. It is zero past the last channel."""
        return tirx.reinterpret("float32", self._entry("factors", at, channel))

    def size(self, at: At, filter_: Expr) -> Expr:
        return tirx.reinterpret("float32", self._entry("sizes", at, filter_))

    def scale(self, at: At, filter_: Expr) -> Expr:
        return tirx.reinterpret("float32", self.scale_cell(at, filter_))

    def variance(self, at: At, measure: Expr) -> Expr:
        return tirx.reinterpret("float32", self._variance_cell(at, measure))

    def cell(self, at: At, number: Expr, filter_tile: Expr, within: Sequence[Expr]) -> Expr:
        """At the `group` and point of `at`, in pass `number`. `within` is a place in the panel."""
        tiling = self.tiling
        if tiling.is_derived:
            number, filter_tile = 0, number * lowered(tiling.pass_tiles) + filter_tile
        panels = (number * math.prod(tiling.points) + self._point(at)) * lowered(self._pitch)
        return self._entry("panels", at, panels + flatten((filter_tile, *within), (1, *self.panel)))

    def _summing(self) -> Launch:
        """Takes the statistics of the limits, and the sum of the magnitudes in each phase of a stride."""
        task, axes = self.taps.task, self._phases | {"channel": self.tiling.tile_filters}

        def magnitude(at: At) -> Expr:
            places = list(zip(self._sweeps, at.each("phase"), at.each("tap"), strict=True))
            exists = all_of(*(test for sweep, phase, tap in places for test in sweep.has_tap(phase, tap)))
            taps = each("cell", [sweep.tap(phase, tap) for sweep, phase, tap in places])
            return only_if(exists, tirx.abs(self.taps.stage(at, **taps)))

        self.of_word = stage("of_word", axes, magnitude, each("tap", [sweep.taps for sweep in self._sweeps]))
        self._word_sizes = memory("word_sizes", task.grid | axes, "float32")
        kept = stage("kept", axes, lambda at: put(self._word_sizes(at, **task), self.of_word(at)))
        return Launch(task, kept, self.limits.stored)

    def _equalizing(self) -> Launch:
        """Writes the factors and the sizes."""
        tiling, task = self.tiling, Task(group=self.tiling.geometry.groups)
        channels = {"word": tiling.channels}
        filters = {"filter_tile": tiling.filter_tiles, "channel": tiling.tile_filters}
        squares = stage("squares", channels, lambda at: self.limits.squares(at.moved(**task)), filters)
        most = stage("most", {}, squares, channels, reducer=te.max)

        def factor(at: At) -> Expr:
            share = tirx.max(squares(at) / (most() + wide(float(np.finfo(WIDE).tiny))), wide(_LEAST_SHARE))
            dither = (at.word * _DITHER_STEP % _DITHER_PERIOD).astype(WIDE) * wide(_DITHER / _DITHER_PERIOD)
            value = tirx.sqrt(share) * (dither + wide(1)) * wide(_SOURCE_GAIN)
            value = te.if_then_else(at.word < index(tiling.channels), value, wide(0))
            return put(self._entry("factors", task, at.word), _bits(value))

        axes = {"filter_tile": tiling.filter_tiles} | self._phases | {"channel": tiling.tile_filters}
        self.by_phase = stage("by_phase", axes, lambda at: self._word_sizes(at, **task), channels)
        total = stage("total", filters, self.by_phase, self._phases)

        def sizes(at: At) -> Expr:
            filter_ = at.filter_tile * tiling.tile_filters + at.channel
            own = put(self._phase_sizes(at, **task, filter=filter_), self.by_phase(at))
            return own + put(self._entry("sizes", task, filter_), _bits(total(at)))

        factors = stage("factors", {"word": tiling.spans * tiling.span}, factor)
        return Launch(task, factors, stage("sizes", axes, sizes))

    def _quantizing(self) -> Launch:
        """A task takes a span of a register tile of filters to one `plane` of points after another, and
        writes their scales and their part of the panels."""
        tiling, task, (depth, *plane) = self.tiling, self.span_taps.task, self.tiling.transforms
        words, channel = {"word": tiling.span}, {"channel": tiling.tile_filters}
        planes = {"point_d": depth.points}

        def filter_of(at: At) -> Expr:
            return task.filter_tile * tiling.tile_filters + at.channel

        def root(at: At) -> Expr:
            """Applied twice, since the inverse of a size itself may overflow."""
            least = single(float(np.finfo("float32").smallest_subnormal))
            return single(1) / tirx.sqrt(tirx.max(self.size(task, filter_of(at)), least))

        def divisor(at: At) -> Expr:
            factor = self.factor(task, task.span * tiling.span + at.word)
            return tirx.Select(factor > single(0), single(_SOURCE_GAIN) / factor, single(0))

        def normalized(at: At) -> Expr:
            return self.span_taps.stage(at) * self.roots(at) * (self.roots(at) * divisors(at))

        self.roots, divisors = stage("roots", channel, root), stage("divisors", words, divisor)
        self.normalized = stage("normalized", self.span_taps.stage.axes, normalized)

        def coefficient(at: At) -> Expr:
            row = at.point_d * depth.folds + at.cell_d
            return chosen(at.tap, [chosen(row, list(map(single, column))) for column in depth.g.T])

        taps = depth.g.shape[1]
        coefficients = stage("coefficients", planes | {"cell_d": depth.folds, "tap": taps}, coefficient)

        def along_depth(at: At) -> Expr:
            terms = [coefficients(at, tap=tap) * self.normalized(at, cell_d=tap) for tap in range(taps)]
            return sum(terms[1:], terms[0])

        matrices = [np.eye(depth.folds), *(each.g for each in plane)]
        self.separable = separable(
            "weights",
            matrices,
            (2, 1, 0),
            along_depth,
            planes | words,
            tiling.tile_filters,
            tiling.lanes,
            True,
        )
        self.plane = stage("plane", planes | words | self.separable.cells | channel, self.separable.read)

        def weight(at: At, word: Expr) -> Expr:
            places = zip((0, at.point_h, at.point_w), tiling.folds, at.each("fold"), strict=True)
            return self.plane(
                at, **each("cell", [point * count + fold for point, count, fold in places]), word=word
            )

        rows = each("point", tiling.points) | each("fold", tiling.folds)
        self.squares = stage("squares", rows | channel, lambda at: sum_of_squares(weight(at, at.word)), words)
        self.largest = stage(
            "largest", rows | channel, lambda at: tirx.abs(weight(at, at.word)), words, reducer=te.max
        )

        def inverse(at: At) -> Expr:
            norm = tirx.sqrt(self.squares(at) + single(LEAST_SQUARES))
            scale = tirx.max(norm * single(1 / WEIGHT_NORM), self.largest(at) * single(1 / SOURCE_NORM))
            cell = self.scale_cell(at.moved(**task), filter_of(at))
            return also_put(cell, _bits(scale * single(1 / _SOURCE_GAIN)), True, single(1) / scale)

        self.inverse, pairs = stage("inverse", rows | channel, inverse), tiling.span // PAIR.size

        def pack(at: At) -> Expr:
            parts = (rounded(weight(at, at.pair * PAIR.size + part), self.inverse(at)) for part in (0, 1))
            number, filter_tile = unflatten(task.filter_tile, self._passes)
            pair = task.span * pairs + at.pair
            cell = self.cell(at.moved(**task), number, filter_tile, (*at.each("fold"), pair, at.channel))
            return put(cell, paired(*parts), tiling.has_pair(pair), self._streamed)

        return Launch(task, stage("pack", rows | {"pair": pairs} | channel, pack))

    def _measuring(self) -> Launch:
        """Writes the variances. Each factor's rounding meets the other's norm."""
        tiling = self.tiling
        task = Task(group=tiling.geometry.groups, point_d=tiling.points[0])
        points, filters = each("point", tiling.points[1:]), {"filter": tiling.filters}
        unit = ROUNDING_VARIANCE * (1 + (WEIGHT_NORM / SOURCE_NORM) ** 2) * VARIANCE_GAIN

        def scale(at: At) -> Expr:
            return self.scale(at.moved(**task), at.filter)

        padded = {"filter": self._filters}
        self.coarsest = stage("coarsest", points | padded, scale, self._spans, reducer=te.max)

        def size(at: At) -> Expr:
            return self.size(task, at.filter).astype(WIDE)

        def error(at: At) -> Expr:
            return self.coarsest(at).astype(WIDE) * size(at)

        def share_of_window(at: At) -> Expr:
            """A result of a deconvolution meets only the taps of its phase."""
            places = zip(tiling.transforms, self._sweeps, at.moved(**task).each("point"), strict=True)
            phases = [
                chosen(point, [index(int(np.flatnonzero(column)[0]) % sweep.phases) for column in t.a.T])
                for t, sweep, point in places
            ]
            own = self._phase_sizes(at, **each("phase", phases), group=task.group).astype(WIDE)
            return tirx.Select(own > wide(0), error(at) / own, wide(0))

        worst = stage("worst", points, share_of_window, filters, reducer=te.max)
        errors = stage("errors", points, lambda at: sum_of_squares(error(at)), filters)
        sizes = stage("sizes", {}, lambda at: sum_of_squares(size(at)), filters)

        def write(at: At) -> Expr:
            mean = errors(at) / (sizes() + wide(float(np.finfo(WIDE).tiny)))
            cells = (self._variance_cell(at.moved(**task), measure) for measure in (WORST, MEAN))
            return sum(
                put(cell, _bits(variance * wide(unit)))
                for cell, variance in zip(cells, (worst(at) * worst(at), mean), strict=True)
            )

        return Launch(task, stage("variances", points, write))
