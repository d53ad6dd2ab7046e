"""How a pass over contiguous memory is cut into rows, blocks and tasks."""

import math

from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open, larger, round_up, smaller

BLOCK_ROWS = 4  # added up in registers, between two visits to a task's sums
_OPEN_ROW_VECTORS = 8  # at least, so that the loop over them repays its start
_MOST_TASKS = 256  # four for each of 64 cores
_LEAST_TASK_BYTES, _LEAST_TASK_ROWS = 32 << 10, 32  # every task of a sum also writes a row of partial results


class Rows:
    """Each item is `planes` runs of `length` elements, read in rows of `width` and shared by `parts` tasks.

    The width is whole vectors, chosen so that a column of a plane always holds the same channel. One
    kernel then serves either layout and any channel count with full vectors.
    """

    def __init__(self, problem: Normalize, machine: Machine, knobs: Knobs) -> None:
        lanes = machine.lanes(ITEM_BYTES[problem.dtype])
        self.lanes, self.planar = lanes, problem.layout == "NCDHW"
        self.planes: Extent
        self.planes, period = (problem.channels, 1) if self.planar else (1, problem.channels)
        # The times that a row goes through its channels. An open count of them is whole vectors.
        if is_open(period):
            self.copies = ceil_div(_OPEN_ROW_VECTORS * lanes, period)
        else:
            self.copies = round_up(knobs["vectors"] * lanes, math.lcm(period, lanes)) // period
        self.width, self.length = self.copies * period, problem.positions * period
        self.ragged = is_open(self.copies) or not divides(self.copies, problem.positions)
        self.rows = ceil_div(problem.positions, self.copies)
        self.whole_blocks = problem.positions // (self.copies * BLOCK_ROWS)
        blocks = ceil_div(self.rows, BLOCK_ROWS)
        worthwhile = smaller(
            self.length // (_LEAST_TASK_BYTES // ITEM_BYTES[problem.dtype]), self.rows // _LEAST_TASK_ROWS
        )
        wanted = larger(1, smaller(ceil_div(_MOST_TASKS, problem.batch * self.planes), worthwhile))
        self.turns = ceil_div(blocks, wanted)  # the blocks of one task
        self.parts = ceil_div(blocks, self.turns)
        self.grid = {"item": problem.batch, "plane": self.planes, "part": self.parts}
