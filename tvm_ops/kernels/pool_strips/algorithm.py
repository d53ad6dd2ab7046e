"""Maxima, averages and the gradient of maxima, over small windows."""

import math

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.pool_strips.cost import estimate_strips
from tvm_ops.kernels.pool_strips.tiling import PoolStripTiling
from tvm_ops.kernels.tiled.fitting import cached_traffic, stream_choices
from tvm_ops.kernels.tiled.tiling import H, W
from tvm_ops.kernels.tiled.windows import Sliding, forward_windows
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import divides, is_open, surely

_LONGEST_WINDOW, _LEAST_LANES = 4, 4


class StripPool(Algorithm[Pooling]):
    """Nothing is staged, and no tap has a branch of its own."""

    name = "pool_strips"
    solves = Pooling
    fitted = ("bands", "strips")
    timed = ("positions", "prefetched", "streamed")

    def declines(self, problem: Pooling, machine: Machine) -> str | None:
        if problem.kind == "lp" or problem.backward != problem.indices:
            return "it computes maxima, averages, and the gradient of maxima from indices"
        if problem.layout != "NDHWC" or not surely(_LEAST_LANES, problem.channels):
            return "it needs a vector of channels, and those last"
        for window in forward_windows(problem)[1:]:
            if not isinstance(window, Sliding) or window.axis.dilation > 1 or window.may_be_empty:
                return "it needs dense sliding windows that all hold a cell"
            if not all(surely(cells, _LONGEST_WINDOW) for cells in (window.axis.kernel, window.axis.stride)):
                return "it is for small windows"
        too_long = problem.indices and not surely(math.prod(problem.sizes[0]), 2**31 - 2)
        return "indices may not fit in 32 bits" if too_long else None

    def choices(self, problem: Pooling, machine: Machine, threads: int) -> Choices:
        # Longer strips save instructions, but go less in order and leave less in L1 for the next line.
        positions: tuple[int, ...]
        if (width := forward_windows(problem)[W]).step > 1:
            positions = (1,) if problem.backward else (2, 1, 3) if width.taps > width.step else (1, 2)
        else:
            positions = (4, 1, 2, 3, 6) if machine.registers >= 32 or not problem.backward else (2, 1)
        in_lines = divides(LINE_BYTES, problem.channels * ITEM_BYTES[problem.outputs[0].dtype])
        streamed = stream_choices(problem, machine) if in_lines else (0,)
        if problem.backward and machine.vector_bytes < LINE_BYTES:
            # Indices advance as fast as the result, so their loads can keep 4 KiB apart from its pending
            # stores. On Zen 3 each then waits for memory, and the kernel takes four times as long.
            streamed = tuple(sorted(streamed))
        height = forward_windows(problem)[H]
        lines = (1, 2) if height.taps > height.step else (1,)
        return ({"lines": lines} if problem.backward else {"prefetched": (1, 0)}) | {
            "positions": positions,
            "bands": (2, 1, 4, 8, 16),
            "strips": (64, 1, 2, 4, 8, 16, 32),
            "streamed": streamed,
        }

    def menu(self, kind: Pooling, machine: Machine, threads: int) -> list[Knobs]:
        """At open channels it beats tiled pooling, whose vectors are then single registers."""
        usual = {knob: values[0] for knob, values in self.choices(kind, machine, threads).items()}
        return [usual | {"bands": 8}] if is_open(kind.channels) else []

    def estimate(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Estimate | None:
        return estimate_strips(PoolStripTiling(problem, machine, knobs))

    def build(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.pool.out_of_window import with_scatter_fallback
        from tvm_ops.kernels.pool_strips.forward import PoolStrips
        from tvm_ops.kernels.pool_strips.gradient import GradientOfMaxima
        from tvm_ops.kernels.pool_strips.places import Places
        from tvm_ops.kernels.stages.markers import outgrows
        from tvm_ops.schedules.pool_strips import schedule_forward, schedule_gradient

        # A gradient is mostly its result, which would push the indices out of the cache.
        capacity = machine.streamed_bytes if problem.backward else cached_traffic(machine)
        streamed = outgrows(problem.nbytes, capacity) if knobs["streamed"] else False
        places = Places(PoolStripTiling(problem, machine, knobs), streamed)
        if problem.backward:
            schedule_gradient(gradient := GradientOfMaxima(places))
            return Launches(with_scatter_fallback(problem, [gradient.launch]))
        schedule_forward(pool := PoolStrips(places))
        return Launches([pool.launch])
