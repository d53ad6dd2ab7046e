"""The gradient of an adaptive average in NCDHW, whose windows along W follow no pattern."""

import math

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.tiled.fitting import item_bytes
from tvm_ops.kernels.tiled.tiling import W
from tvm_ops.kernels.tiled.windows import Adaptive, forward_windows
from tvm_ops.machine.table import Machine
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import capped, ceil_div

_MOST_WINDOWS = 1 << 14  # along W, which bounds a task's scratch
_TASK_CYCLES, _ROW_CYCLES, _WINDOW_CYCLES, _STORE_CYCLES = 200, 20, 4, 2  # on the scale of tiled pooling's


class SpreadAverageGradient(Algorithm[Pooling]):
    """A gather would look up each lane's windows. This stores one window's share in whole vectors."""

    name = "spread_average_gradient"
    solves = Pooling

    def declines(self, problem: Pooling, machine: Machine) -> str | None:
        width = forward_windows(problem)[W]
        if not (problem.backward and problem.kind == "avg" and isinstance(width, Adaptive)):
            return "it only computes the gradient of an adaptive average whose windows differ along W"
        if problem.layout != "NCDHW" or problem.x_dtype not in ("float32", "float64"):
            return "it sums in the rows of a float32 or float64 result in NCDHW"
        return "a row has too many windows" if width.out > _MOST_WINDOWS else None

    def choices(self, problem: Pooling, machine: Machine, threads: int) -> Choices:
        return {"lines": (32, 4, 8, 16, 64)}

    def estimate(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Estimate | None:
        *outer, height, _ = problem.x.shape
        width, planes = forward_windows(problem)[W], math.prod(outer)
        tasks = planes * ceil_div(height, capped(knobs["lines"], height))
        stores = float(ceil_div(width.taps, machine.lanes(item_bytes(problem.x))))
        row = _ROW_CYCLES + width.out * (_WINDOW_CYCLES + stores * _STORE_CYCLES)
        arithmetic = float(planes * height) * row + float(tasks) * (_TASK_CYCLES + width.out * _WINDOW_CYCLES)
        return Estimate(tasks, {"arithmetic": arithmetic, "memory": problem.nbytes / 8})

    def build(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.spread.compute import Spread
        from tvm_ops.schedules.spread import schedule_spread

        lines = capped(knobs["lines"], problem.x.shape[3])
        schedule_spread(spread := Spread(problem, lines, machine.lanes(item_bytes(problem.x))))
        return Launches([spread.launch])
