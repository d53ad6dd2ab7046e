"""Writes rows to the places that a table names."""

from tvm import tirx

from tvm_ops.kernels.elementwise.integers import on_integers
from tvm_ops.kernels.stages.axes import At, Task, flatten, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, put
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.rows import ScatterRows
from tvm_ops.problem.sizes import capped, ceil_div, smaller
from tvm_ops.schedules.elementwise import schedule_elementwise

_TASK_CELLS = 16384


def scatter_rows(problem: ScatterRows, machine: Machine, knobs: Knobs) -> list[Launch]:
    """Only the columns are shared among threads, so that updates of one cell keep their order."""
    (indices, updates, *x), y = map(flat, problem.inputs), flat(*problem.outputs)
    width, cells = problem.width, problem.rows * problem.width
    part, columns = Task(part=ceil_div(cells, _TASK_CELLS)), Task(part=ceil_div(width, _TASK_CELLS))

    def start(at: At) -> Expr:
        cell = part.part * _TASK_CELLS + at.cell
        value = x[0](offset=cell) if x else tirx.const(0, y.tensor.dtype)
        return put(y(offset=cell), value, cell < index(cells))

    def update(at: At) -> Expr:
        row, column = indices(offset=at.row).astype("int64"), columns.part * _TASK_CELLS + at.cell
        target = y(offset=flatten([row, column], [problem.rows, width]))
        value = updates(offset=flatten([at.row, column], [problem.count, width]))
        if problem.reduction != "none":
            value = (on_integers if "int" in problem.dtype else operated)(problem.reduction, target, value)
        return only_if(all_of(row >= 0, row < index(problem.rows)), put(target, value, column < index(width)))

    lanes = machine.lanes(max(ITEM_BYTES[problem.dtype], 4))
    starting = Launch(part, stage("started", {"cell": _TASK_CELLS}, start))
    updating = Launch(
        columns, stage("updated", {"row": problem.count, "cell": smaller(width, _TASK_CELLS)}, update)
    )
    schedule_elementwise(starting, lanes)
    schedule_elementwise(updating, capped(lanes, width))
    return [starting, updating]
