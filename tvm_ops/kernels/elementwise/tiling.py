"""How the cells of an elementwise problem are cut into rows, vectors and tasks."""

import itertools
import math
from dataclasses import dataclass

from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, larger, smaller

_TASK_VECTORS = 512


@dataclass(frozen=True)
class Run:
    """Axes that lie side by side in memory, and that each input either has or is broadcast along."""

    extent: Extent
    spanned: tuple[bool, ...]


class Runs:
    """Vectors go along the last run, the `columns`. Where that is short, one holds several `rows` of it."""

    def __init__(self, problem: Elementwise, machine: Machine) -> None:
        dtypes = (problem.work_dtype, *problem.read_dtypes, problem.out_dtype)
        lanes = machine.lanes(max(ITEM_BYTES[each] for each in dtypes))
        extents = dict(zip("NCDHW", problem.y.shape, strict=True))
        groups = itertools.groupby(
            (axis for axis in problem.layout if extents[axis] != 1),
            lambda axis: tuple(axis in span for span in problem.spans),
        )
        runs = [Run(math.prod(extents[axis] for axis in axes), spanned) for spanned, axes in groups]
        self.all = [Run(1, (False,) * len(problem.spans))] * (2 - len(runs)) + runs
        *outer, self.rows, self.columns = (run.extent for run in self.all)
        self.short = not is_open(self.columns) and self.columns < lanes
        self.vector_rows = lanes // self.columns if self.short else 1
        self.lanes = self.vector_rows * self.columns if self.short else lanes
        # Whether rows follow one another without a part of a vector between them, as streaming needs.
        self.whole_vectors = (
            is_open(self.columns) or self.rows == 1 or self.columns * self.vector_rows % lanes == 0
        )
        row_vectors, steps = ceil_div(self.columns, self.lanes), ceil_div(self.rows, self.vector_rows)
        self.task_vectors = smaller(row_vectors, _TASK_VECTORS)
        self.task_steps = smaller(steps, larger(1, _TASK_VECTORS // row_vectors))
        self.outer = {f"run{number}": extent for number, extent in enumerate(outer)}
        self.grid = self.outer | {
            "rows": 1 if steps == 1 else ceil_div(steps, self.task_steps),
            "columns": ceil_div(row_vectors, _TASK_VECTORS),
        }
