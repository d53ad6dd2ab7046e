"""A formula at every cell, in one pass."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ops.kernels.elementwise.integers import cast, literal
from tvm_ops.kernels.elementwise.steps import Steps
from tvm_ops.kernels.elementwise.tiling import Runs
from tvm_ops.kernels.stages.axes import At, Task, flatten, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, only_if, outgrows, put
from tvm_ops.kernels.stages.views import decode, encode, flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import INTEGERS
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import typed
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import divides
from tvm_ops.schedules.elementwise import schedule_elementwise


def elementwise(problem: Elementwise, machine: Machine, knobs: Knobs) -> list[Launch]:
    runs = Runs(problem, machine)
    streamed = bool(knobs["streamed"]) and outgrows(problem.y.nbytes, machine.streamed_bytes)
    task = Task(**runs.grid)
    y, inputs = flat(problem.y), [flat(operand) for operand in problem.inputs]

    def result(at: At) -> Expr:
        row = (task.rows * index(runs.task_steps) + at.step) * runs.vector_rows
        column = (task.columns * index(runs.task_vectors) + at.vector) * runs.lanes
        needed = tirx.all(row < index(runs.rows), column < index(runs.columns))
        if runs.short:
            row, column = row + at.lane // runs.columns, at.lane % runs.columns
            live = divides(runs.vector_rows, runs.rows) or row < index(runs.rows)
        else:
            column += at.lane
            live = divides(runs.lanes, runs.columns) or column < index(runs.columns)
        cell = [*(task[run] for run in runs.outer), row, column]

        def offset(spanned: Sequence[bool]) -> Expr:
            kept = [place for place, spans in enumerate(spanned) if spans]
            return flatten([cell[place] for place in kept], [runs.all[place].extent for place in kept])

        values = [
            (decode(memory(offset=offset([run.spanned[number] for run in runs.all])), x.dtype, dtype), dtype)
            for number, (memory, x, dtype) in enumerate(
                zip(inputs, problem.inputs, problem.read_dtypes, strict=True)
            )
        ]
        steps = Steps(at, runs.lanes, live)
        value, _ = typed(problem.formula, values, literal, steps, problem.work_dtype)
        target = y(offset=offset([True] * len(cell)))
        stored = (cast if problem.wraps and problem.out_dtype in INTEGERS else encode)(
            value, problem.out_dtype
        )
        first, *rest = *steps.puts, put(target, stored, live, streamed)
        return only_if(needed, sum(rest, first))

    axes = {"step": runs.task_steps, "vector": runs.task_vectors, "lane": runs.lanes}
    schedule_elementwise(launch := Launch(task, stage("result", axes, result)))
    return [launch]
