"""Ranges, and running totals of any type."""

from tvm import te

from tvm_ops.kernels.elementwise.integers import on_integers
from tvm_ops.kernels.stages.axes import At, Task, flatten, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, only_if, put
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import INTEGERS, ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sequences import Accumulate, Arange
from tvm_ops.problem.sizes import capped, ceil_div, divides, smaller
from tvm_ops.schedules.elementwise import schedule_elementwise

_TASK_CELLS, _TASK_VECTORS = 8192, 64


def arange(problem: Arange, machine: Machine, knobs: Knobs) -> list[Launch]:
    y, task = flat(*problem.outputs), Task(block=ceil_div(problem.count, _TASK_CELLS))

    def result(at: At) -> Expr:
        cell = task.block * _TASK_CELLS + at.cell
        value = index(problem.start) + cell * index(problem.step)
        return only_if(cell < index(problem.count), put(y(offset=cell), value))

    return [Launch(task, stage("result", {"cell": smaller(problem.count, _TASK_CELLS)}, result))]


def accumulate(problem: Accumulate, machine: Machine, knobs: Knobs) -> list[Launch]:
    """A task takes a few vectors of each row in turn, and reads their totals so far from y."""
    (source,), (result,), width = problem.inputs, problem.outputs, problem.width
    x, y, operate = flat(source), flat(result), on_integers if problem.dtype in INTEGERS else operated
    lanes = capped(machine.lanes(max(ITEM_BYTES[problem.dtype], 4)), width)
    vectors = smaller(ceil_div(width, lanes), _TASK_VECTORS)
    items = ceil_div(_TASK_CELLS, problem.count * vectors * lanes)
    task = Task(items=ceil_div(problem.batch, items), columns=ceil_div(width, _TASK_VECTORS * lanes))

    def total(at: At) -> Expr:
        item, first = (
            task["items"] * index(items) + at.item,
            (task.columns * _TASK_VECTORS + at.vector) * lanes,
        )
        row, step = (index(problem.count - 1) - at.row, -1) if problem.reverse else (at.row, 1)

        def kept(row: Expr) -> Expr:
            return y(offset=flatten([item, row if problem.cumulative else 0, first + at.lane], result.shape))

        cell = x(offset=flatten([item, row, first + at.lane], source.shape))
        value = te.if_then_else(at.row < 1, cell, operate(problem.operator, kept(row - step), cell))
        live = divides(lanes, width) or first + at.lane < index(width)
        return only_if(te.all(item < index(problem.batch), first < index(width)), put(kept(row), value, live))

    axes = {"item": items, "row": problem.count, "vector": vectors, "lane": lanes}
    schedule_elementwise(launch := Launch(task, stage("result", axes, total)))
    return [launch]
