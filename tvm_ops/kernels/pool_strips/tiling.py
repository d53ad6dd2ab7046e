"""Register tiles and tasks of pooling in strips."""

import math

from tvm_ops.kernels.conv.geometry import Sweep
from tvm_ops.kernels.tiled.fitting import item_bytes
from tvm_ops.kernels.tiled.windows import Sliding, forward_windows
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import capped, ceil_div, evened, larger, usual


class PoolStripTiling:
    """A position is a window, or for a gradient the cells of x in one stride. A register tile is `lines` by
    `positions` of them in one plane, and a cache line of channels.

    A task takes `bands` by `strips` tiles at one position along D. The next takes the next position, and so
    finds the planes that they share in the cache.
    """

    def __init__(self, problem: Pooling, machine: Machine, knobs: Knobs) -> None:
        self.problem, self.machine, self.item_bytes = problem, machine, item_bytes(problem.x)
        self.dtype = "float64" if problem.x_dtype == "float64" else "float32"
        axes = [window.axis for window in forward_windows(problem)[1:] if isinstance(window, Sliding)]
        self.sweeps = self.depth, self.height, self.width = [Sweep(axis, problem.backward) for axis in axes]
        self.lanes = min(LINE_BYTES // self.item_bytes, 1 << usual(problem.channels).bit_length() - 1)
        self.vector_registers = ceil_div(self.lanes, machine.lanes(self.item_bytes))
        self.vectors = ceil_div(problem.channels, self.lanes)
        self.lines = capped(knobs.get("lines", 1), self.height.positions)
        self.positions = capped(knobs["positions"], self.width.positions)
        self.rows, self.cells = self.height.span(self.lines), self.width.span(self.positions)
        self.prefetched = bool(knobs.get("prefetched"))
        # Else a row outside x reads the nearest one, which changes no maximum.
        is_padded = self.depth.padded or self.height.padded
        self.skips_rows = problem.backward or (problem.kind == "avg" and is_padded)
        self.tile = (self.lines * self.height.phases, self.positions * self.width.phases)
        # A gradient's task checks the windows of its own positions, and padding may make more of those.
        planes, rows, cells = (larger(sweep.positions, sweep.axis.out) for sweep in self.sweeps)
        bands, strips = ceil_div(rows, self.lines), ceil_div(cells, self.positions)
        self.bands, self.strips = evened(knobs["bands"], bands), evened(knobs["strips"], strips)
        # It checks them this many planes early, so that the check, which reads in order, fetches them.
        self.lead = max(0, self.depth.extremes[1]) if problem.backward else 0
        self.grid = {
            "item": problem.batch,
            "block_h": ceil_div(bands, knobs["bands"]),
            "block_w": ceil_div(strips, knobs["strips"]),
            "plane": planes + self.lead,
        }
        self.tasks = math.prod(self.grid.values())
