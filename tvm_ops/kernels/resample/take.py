"""Copies the cells that three tables name."""

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Task, stage
from tvm_ops.kernels.stages.dense import named, volume
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, dtype_of, index, only_if, put
from tvm_ops.machine.table import Machine
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resample import Take
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.schedules.elementwise import schedule_elementwise

_TASK_ROWS = 32
_TAKEN_TOGETHER = 4  # cells, each a load of its own


def take(problem: Take, machine: Machine, knobs: Knobs) -> list[Launch]:
    x, y = volume(problem.inputs[0]), volume(*problem.outputs)
    tables = [named(table, "out") for table in problem.inputs[1:]]
    depth, height, width = problem.out
    task = Task(channel=problem.channels, d=depth, rows=ceil_div(height, _TASK_ROWS))

    def copy(at: At) -> Expr:
        row = task.rows * _TASK_ROWS + at.row
        cells = [table(out=out) for table, out in zip(tables, (task.d, row, at.w), strict=True)]
        d, h, w = (tirx.max(cell, 0).astype("int64") for cell in cells)
        value = x(task, d=d, h=h, w=w)
        value = tirx.Select((cells[0] | cells[1] | cells[2]) < 0, tirx.const(0, dtype_of(value)), value)
        return only_if(row < index(height), put(y(task, h=row, w=at.w), value))

    launch = Launch(task, stage("result", {"row": _TASK_ROWS, "w": width}, copy))
    schedule_elementwise(launch, _TAKEN_TOGETHER)
    return [launch]
