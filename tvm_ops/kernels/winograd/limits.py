"""What a layer's weights allow of a tile, found as they are packed. It holds the rule for counting."""

import math

import numpy as np
from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.stages.axes import At, Stage, Task, chosen, each, memory, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.magnitudes import is_not_finite, magnitude
from tvm_ops.kernels.stages.markers import Expr, all_of, index, put
from tvm_ops.kernels.winograd.cost import gather_error
from tvm_ops.kernels.winograd.tiling import WinogradTiling
from tvm_ops.problem.conv import WINDOW_BOUND

_WIDE = "float64"
_MOST_RATIO = 1024.0
# The worst result's error, over the predicted error times its filter's 2-norm times the tile's largest value.
_WORST_ERROR = 8.0
# Weights of one sign make partial sums that grow steadily, so this share of their sum adds to that norm.
_DRIFT = 0.1
_SAME_SIZE = 1 - 1e-4  # leaves room for the rounding of a filter's sums
_STATISTICS = 5


def _number(value: float) -> Expr:
    return tirx.const(value, _WIDE)


class Limits:
    """A packing task sums some `statistics` of its `taps`, and `launch` judges the filters by them."""

    def __init__(self, tiling: WinogradTiling, task: Task, taps: Stage) -> None:
        self.tiling, dtype = tiling, tiling.problem.sum_dtype
        own = {"statistic": _STATISTICS, "channel": tiling.tile_filters}
        self._shared = shared = memory("statistics", task.grid | own, dtype)

        def term(at: At) -> Expr:
            weight = taps(at)
            size, is_used = tirx.abs(weight), magnitude(weight) > 0
            fraction = tirx.abs(weight - tirx.nearbyint(weight))
            return chosen(
                at.statistic, [size, weight * weight, is_used.astype(dtype), fraction, size - weight]
            )

        self.statistics = stage("of_task", own, term, each("cell", tiling.geometry.kernel))
        self.stored = stage("stored", own, lambda at: put(shared(at, **task), self.statistics(at)))

        tiles = {"group": task.grid["group"], "filter_tile": tiling.filter_tiles}
        self.totals = stage(
            "totals", tiles | own, lambda at: shared(at).astype(_WIDE), {"word": tiling.words}
        )
        filters = tiles | {"channel": tiling.tile_filters}
        self.largest = stage("largest", {"measure": 3}, self._measure, filters, reducer=te.max)
        self.launch = Launch(Task(), stage("result", {}, self._findings))

    def squares(self, at: At) -> Expr:
        """Of the taps that join a `word` to a filter, for a later launch."""
        return self._shared(at, statistic=1).astype(_WIDE)

    def _measure(self, at: At) -> Expr:
        """Of a filter: whether it is no counter, how concentrated it is, and the most that it amplifies."""
        size, squares, used, fractions, negative = (
            self.totals(at, statistic=statistic) for statistic in range(_STATISTICS)
        )
        geometry = geometry_of(self.tiling.problem)
        weights = index(geometry.source_channels * math.prod(geometry.kernel)).astype(_WIDE)
        # A filter counts the cells of a mask if it is whole numbers, or of one size, and its users then
        # compare the result with a number. A blur is compared with zero, which rounding would cross
        # wherever only weights of next to nothing meet the mask.
        is_even = all_of(used > weights * _number(63 / 64), squares * weights < size * size * 2)
        is_ordinary = all_of(
            fractions > 0, size * size < used * squares * _number(_SAME_SIZE), tirx.Or(negative > 0, is_even)
        )
        error = squares + (size - negative) * (size - negative) * _number(_DRIFT**2)
        concentration = error / (size * size + _number(float(np.finfo(_WIDE).tiny)))
        gain = tirx.Select(is_not_finite(squares), squares, size)
        return magnitude(chosen(at.measure, [is_ordinary.astype(_WIDE), concentration, gain]))

    def _findings(self, _: At) -> Expr:
        tiling, info = self.tiling, np.finfo(self.tiling.problem.sum_dtype)
        is_ordinary, concentration, gain = (
            tirx.reinterpret(_WIDE, self.largest(measure=measure)) for measure in range(3)
        )
        # A result of a deconvolution meets only the taps of its phase.
        sweeps = geometry_of(tiling.problem).sweeps
        phases = math.prod(sweep.axis.kernel / max(1, sweep.axis.kernel // sweep.phases) for sweep in sweeps)
        unit, length = gather_error(tiling)
        allowed = WINDOW_BOUND / (_WORST_ERROR * unit * float(info.eps / np.finfo("float32").eps))
        concentration = tirx.min(concentration * _number(phases), _number(1))
        ratio = _number(allowed) / tirx.sqrt(concentration * index(length).astype(_WIDE))

        growth = math.prod(abs(each.b).sum(1).max() for each in tiling.transforms)
        later = math.prod(
            abs(each.g).max() * abs(each.a).sum(1).max() * each.folds for each in tiling.transforms
        )
        ceiling = _number(float(info.max / 2 / growth)) / tirx.max(gain * _number(float(later)), _number(1))
        return (
            Finding.ALL_TERMS.note(tirx.Or(is_ordinary < _number(1), is_not_finite(gain)))
            + put(Finding.RATIO.number, tirx.min(ratio, _number(_MOST_RATIO)))
            + put(Finding.CEILING.number, ceiling)
        )
