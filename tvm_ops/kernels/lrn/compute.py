"""Local response normalisation and its gradient."""

from tvm import tirx

from tvm_ops.kernels.stages.elementary import power
from tvm_ops.kernels.stages.markers import Expr
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.fields import Box, Field, Point, TileStages, blend, summed
from tvm_ops.kernels.tiled.tiling import C
from tvm_ops.kernels.tiled.windows import Sliding
from tvm_ops.problem.base import Axis
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.sizes import round_up


def write_lrn(problem: Lrn, tiles: TileStages) -> None:
    *inputs, result = (View.of(operand) for operand in (*problem.inputs, *problem.outputs))
    tiling, dtype = tiles.tiling, "float64" if problem.dtype == "float64" else "float32"
    box, x, channels = tiles.result_box(), tiles.reader(inputs[-1], dtype), problem.channels
    before, after = min(problem.before, channels - 1), min(problem.after, channels - 1)

    def number(value: float) -> Expr:
        return tirx.const(value, dtype)

    def around(inner: Box, before: int, after: int) -> Box:
        """Vectors along C start at whole registers, and so never straddle two blocks of channels."""
        lead = round_up(before, tiling.register) if tiling.lane_axis == C else before
        return tiles.source_box(inner, [_window(channels, lead, after)], [C])

    def window_sum(where: Box, values: Field, before: int, after: int) -> Field:
        window = [_window(channels, before, after)]
        return tiles.reduce("sum", where, summed(window, [C], lambda _, source: values(source), dtype))

    def base(where: Box) -> Field:
        def squares(point: Point) -> Expr:
            return power(x(point), 2)

        staged = (
            tiles.stage("squares", around(where, before, after), squares)
            if tiling.lane_axis == C
            else squares
        )
        total = window_sum(where, staged, before, after)
        return lambda point: number(problem.bias) + number(problem.alpha) * total(point)

    if not problem.backward:
        bases = base(box)
        tiles.finish(box, lambda p: tiles.write(result, p, x(p) * power(bases(p), -problem.beta)))
        return

    grad_y, wider = tiles.reader(inputs[0], dtype), around(box, after, before)
    bases = tiles.stage("bases", wider, base(wider))
    scaled = tiles.stage("scaled", wider, lambda point: grad_y(point) * power(bases(point), -problem.beta))

    def share(point: Point) -> Expr:
        return blend(
            tiles.lane_inside(point, wider.volume), scaled(point) * x(point) / bases(point), number(0)
        )

    shares = window_sum(box, tiles.stage("shares", wider, share), after, before)
    factor = number(2 * problem.alpha * problem.beta)
    tiles.finish(box, lambda p: tiles.write(result, p, scaled(p) - factor * x(p) * shares(p)))


def _window(channels: int, before: int, after: int) -> Sliding:
    return Sliding.of(Axis(channels, channels, before + 1 + after, before=before))
