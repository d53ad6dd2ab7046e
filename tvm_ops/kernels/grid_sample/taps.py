"""From a coordinate to the cells that it blends on one axis, in vectors of positions.

A tap in the zero padding gets a cell inside the volume and the weight NaN, which marks every product of
weights that it enters. A weight of zero would let an infinite cell spoil a result that it has no part in.
"""

import math

from tvm import tirx

from tvm_ops.kernels.resize.tables import cubic_weight
from tvm_ops.kernels.stages.axes import At, Axes, Stage, chosen, stage
from tvm_ops.kernels.stages.elementary import Shared, expanded, fence
from tvm_ops.kernels.stages.markers import Expr, index
from tvm_ops.problem.grid_sample import CUBIC_COEFFICIENT, FARTHEST, LONGEST_AXIS, TAPS, GridSample
from tvm_ops.problem.sizes import Extent


@expanded
def _in_cells(shared: Shared, coordinate: Expr, span: Expr, shift: Expr, limit: Expr) -> Expr:
    """The product is rounded by itself, as in PyTorch and ONNX Runtime, since that decides ties."""
    place = shared((fence((coordinate + shared.number(1)) * span) - shift) * shared.number(0.5))
    return tirx.Select(place < limit, tirx.Max(place, shared.number(0) - limit), limit)


@expanded
def _marked_outside(shared: Shared, weight: Expr, cell: Expr, size: Expr) -> Expr:
    return tirx.Select(tirx.And(shared.number(0) <= cell, cell < size), weight, shared.number(math.nan))


@expanded
def weighted(shared: Shared, value: Expr, weight: Expr) -> Expr:
    return tirx.Select(tirx.isnan(weight), shared.number(0), value * weight)


@expanded
def _reflected(shared: Shared, cell: Expr, period: Expr, mirror: Expr) -> Expr:
    turn = shared(cell - tirx.floor(cell / period) * period)
    return tirx.Min(turn, mirror - turn)


class AxisTaps:
    """`offsets` and `weights` go by tap and position. `stride` is the axis's, in elements."""

    def __init__(self, problem: GridSample, coordinates: Stage, axis: int, stride: Extent) -> None:
        self._problem, name = problem, "dhw"[axis]
        size = tirx.min(index(problem.size[axis]), LONGEST_AXIS).astype("float32")
        span, shift = (size - 1, 0.0) if problem.align_corners else (size, 1.0)

        def place(at: At) -> Expr:
            found = _in_cells(coordinates(at, axis=2 - axis), span, tirx.const(shift), size + FARTHEST)
            return tirx.nearbyint(found) if problem.mode == "nearest" else found

        def cell(at: At) -> Expr:
            return tirx.floor(self.places(at)) + (at.tap.astype("float32") - (problem.mode == "cubic"))

        def offset(at: At) -> Expr:
            found = cell(at)
            if problem.padding == "reflection":
                found = _reflected(found, tirx.max(span + span, 1.0), span + span - shift)
            return tirx.max(tirx.min(found, size - 1), 0.0).astype("int32").astype("int64") * index(stride)

        def weight(at: At) -> Expr:
            found = chosen(at.tap, self._weights(self.places(at) - tirx.floor(self.places(at))))
            return _marked_outside(found, cell(at), size) if problem.padding == "zeros" else found

        positions: Axes = {"position": coordinates.axes["position"]}
        self.places = stage(f"places_{name}", positions, place)
        self.offsets = stage(f"offsets_{name}", {"tap": TAPS[problem.mode]} | positions, offset)
        self.weights = stage(f"weights_{name}", self.offsets.axes, weight)

    def _weights(self, share: Expr) -> list[Expr]:
        if self._problem.mode == "cubic":
            return [cubic_weight(share, tap, CUBIC_COEFFICIENT) for tap in range(4)]
        return [1 - share, share][: TAPS[self._problem.mode]]
