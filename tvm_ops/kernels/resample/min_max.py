"""The range of each row. A task has one row."""

import math
from typing import Any

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Task, stage
from tvm_ops.kernels.stages.dense import named
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, put
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resample import MinMax
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.schedules.resample import schedule_min_max

_VECTORS = 4  # which hide the latency of a comparison


def min_max(problem: MinMax, machine: Machine, knobs: Knobs) -> list[Launch]:
    lanes = machine.lanes(ITEM_BYTES[problem.dtype])
    x, y = named(problem.inputs[0], "row", "cell"), named(problem.outputs[0], "row", "end")
    task, by_lane, results = Task(row=problem.rows), [], []

    def add(name: str, end: int, combine: Any, identity: Expr) -> None:
        reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda _: identity)

        def term(at: At) -> Expr:
            cell = (at.step * _VECTORS + at.vector) * lanes + at.lane
            value = te.if_then_else(cell < index(problem.cells), x(task, cell=cell), identity)
            return tirx.Select(tirx.isnan(value), identity, value)

        axes, steps = {"vector": _VECTORS, "lane": lanes}, {"step": ceil_div(problem.cells, _VECTORS * lanes)}
        by_lane.append(partial := stage(f"{name}_by_lane", axes, term, steps, reducer=reducer))
        whole = stage(name, {"one": 1}, partial, axes, reducer=reducer)
        results.append(stage(f"{name}_result", whole.axes, lambda at: put(y(task, end=end), whole(at))))

    add("least", 0, tirx.Min, tirx.const(math.inf, problem.dtype))
    add("largest", 1, tirx.Max, tirx.const(-math.inf, problem.dtype))
    schedule_min_max(launch := Launch(task, *results), by_lane)
    return [launch]
