"""How a resizing is cut into tasks."""

from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.resize import Resize
from tvm_ops.problem.sizes import ceil_div, larger, round_up

_ROW_CELLS = 2048  # of y, in a task's part of a row


class Blocks:
    """A task has `planes` by `rows` of x, and `columns` of y. In NCDHW each channel is an item of its own."""

    def __init__(self, problem: Resize, machine: Machine) -> None:
        self.dtype = "float64" if problem.dtype == "float64" else "float32"
        self.lanes = machine.lanes(max(ITEM_BYTES[problem.dtype], 4))
        self.planar = problem.layout == "NCDHW" or problem.channels == 1
        self.channels = 1 if self.planar else problem.channels
        items = problem.batch * problem.channels if self.planar else problem.batch
        self.x_shape, self.y_shape = ((items, *size, self.channels) for size in (problem.size, problem.out))
        self.planes = 1 if problem.backward else 2
        self.rows = (self.lanes if problem.backward else 16) if self.planar else 2 if problem.backward else 4
        depth, height, width = *problem.size[:2], problem.out[2]
        self.grid = {
            "item": items,
            "planes": ceil_div(depth, self.planes),
            "rows": ceil_div(height, self.rows),
        }
        self.columns = width
        if not problem.backward:
            # Parts of equal length, in whole vectors and lines.
            parts = ceil_div(width, larger(_ROW_CELLS // self.channels, 16))
            self.columns = round_up(ceil_div(width, parts), 16)
            self.grid["columns"] = ceil_div(width, self.columns)
        beyond = [max(taps - 1, 1) for taps in problem.taps]
        self.spare = (
            self.planes + beyond[0],
            self.rows + beyond[1],
            self.columns,
        )  # how far a task may overhang
