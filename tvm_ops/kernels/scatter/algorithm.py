"""The gradient of max pooling where windows overlap so much that gathering from them all is slow."""

import math

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.tiled.fitting import item_bytes, stream_choices, streaming
from tvm_ops.kernels.tiled.windows import forward_windows
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import ceil_div, usual

_MAX_SCRATCH_BYTES = 2 << 20
_WINDOW_CYCLES, _CELL_CYCLES = 1.2, 0.5  # on the scale of tiled pooling's estimate


class ScatteredMaxGradient(Algorithm[Pooling]):
    """Scalar code, but it takes one step for each window whatever the window's size."""

    name = "scattered_max_gradient"
    solves = Pooling

    def declines(self, problem: Pooling, machine: Machine) -> str | None:
        if not (problem.backward and problem.indices):
            return "it only computes the gradient of max pooling from indices"
        if any(window.may_be_empty for window in forward_windows(problem)):
            return "some windows hold only padding"
        if not _fits(problem, 1) and not _can_sum_in_place(problem):
            return "the volume is too large for a task's scratch"
        return None

    def choices(self, problem: Pooling, machine: Machine, threads: int) -> Choices:
        ways = {0: _fits(problem, 1), 1: _can_sum_in_place(problem)}
        two_lines = problem.layout == "NDHWC" and (_fits(problem, 2) or not ways[0])
        return {
            "in_place": tuple(way for way, possible in ways.items() if possible),
            "lines": (2, 1) if two_lines else (1,),
            "streamed": stream_choices(problem, machine),
        }

    def estimate(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Estimate | None:
        parts = problem.batch * ceil_div(problem.channels, _channels(problem, knobs["lines"]))
        # The hardware fetches lines in pairs and runs ahead, so strided rows waste bandwidth.
        waste = (1 + knobs["in_place"]) / knobs["lines"] if problem.layout == "NDHWC" else 0
        memory, windows = problem.nbytes / 8, float(problem.y.elements) * _WINDOW_CYCLES
        if not knobs["in_place"]:
            return Estimate(
                parts,
                {"arithmetic": windows + problem.x.elements * _CELL_CYCLES, "memory": memory * (1 + waste)},
            )
        # Each addition may miss the cache. Clearing has tasks of its own, which matter more if it dominates.
        misses = min(float(problem.y.elements) * LINE_BYTES, float(problem.x.nbytes)) / 4
        adding = (windows + misses) * (1 + waste)
        return Estimate(
            parts * ceil_div(int(memory), int(4 * adding) + 1), {"arithmetic": adding, "memory": memory}
        )

    def build(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.scatter.compute import Scatter
        from tvm_ops.schedules.scatter import schedule_scatter

        channels, register = _channels(problem, knobs["lines"]), machine.lanes(item_bytes(problem.x))
        register = min(register, channels) if channels > 1 else register
        streamed = streaming(problem, machine, knobs, row_axes=3)
        scatter = Scatter(problem, channels, register, bool(knobs["in_place"]), streamed)
        schedule_scatter(scatter)
        return Launches(scatter.launches)


def _can_sum_in_place(problem: Pooling) -> bool:
    """Not in 16 bits, nor where clearing all of grad_x would touch the fill lanes of a block."""
    return problem.x_dtype in ("float32", "float64") and problem.x.elements == math.prod(problem.x.shape)


def _fits(problem: Pooling, lines: int) -> bool:
    return (
        float(math.prod(problem.sizes[0])) * _channels(problem, lines) * item_bytes(problem.x)
        <= _MAX_SCRATCH_BYTES
    )


def _channels(problem: Pooling, lines: int) -> int:
    """Those of one task. In channels-last order they fill that many cache lines."""
    if problem.layout == "NDHWC":
        return min(
            lines * LINE_BYTES // item_bytes(problem.x), 1 << (usual(problem.channels) - 1).bit_length()
        )
    return CHANNEL_BLOCKS.get(problem.layout, 1)
