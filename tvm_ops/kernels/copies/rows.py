"""Copies the rows that a table names."""

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Task, flatten, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, dtype_of, index, only_if, put
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.rows import GatherRows
from tvm_ops.problem.sizes import capped, ceil_div
from tvm_ops.schedules.elementwise import schedule_elementwise

_TASK_CELLS = 8192


def gather_rows(problem: GatherRows, machine: Machine, knobs: Knobs) -> list[Launch]:
    (x, indices), y, width = map(flat, problem.inputs), flat(*problem.outputs), problem.width
    task_rows = ceil_div(_TASK_CELLS, width)
    task = Task(item=problem.batch, block=ceil_div(problem.count, task_rows))

    def copy(at: At) -> Expr:
        row = task.block * index(task_rows) + at.row
        picked = indices(offset=row).astype("int64")
        cell = x(offset=flatten([task.item, picked, at.cell], problem.inputs[0].shape))
        inside = all_of(picked >= 0, picked < index(problem.rows))
        target = y(offset=flatten([task.item, row, at.cell], problem.outputs[0].shape))
        value = te.if_then_else(inside, cell, tirx.const(0, dtype_of(cell)))
        return only_if(row < index(problem.count), put(target, value))

    launch = Launch(task, stage("result", {"row": task_rows, "cell": width}, copy))
    schedule_elementwise(launch, capped(machine.lanes(max(ITEM_BYTES[problem.dtype], 4)), width))
    return [launch]
