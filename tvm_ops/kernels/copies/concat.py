"""Concatenation along the channels, and its gradient."""

import itertools
import math

from tvm_ops.kernels.stages.axes import At, Stage, Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, lowered, only_if, outgrows, put
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES, Operand
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import Extent, ceil_div
from tvm_ops.schedules.elementwise import schedule_elementwise

_TASK_BYTES, _MAX_UNROLLED_VECTORS = 32 << 10, 16


def concat(problem: Concat, machine: Machine, knobs: Knobs) -> list[Launch]:
    """A task copies each part in turn, at positions few enough to stay in the cache."""
    whole, positions = flat(problem.whole), problem.batch * math.prod(problem.size)
    *starts, channels = (0, *itertools.accumulate(problem.channels))
    item_bytes = ITEM_BYTES[problem.dtype]
    task_positions = ceil_div(_TASK_BYTES, channels * item_bytes)
    streamed = bool(knobs["streamed"]) and outgrows(problem.whole.nbytes, machine.streamed_bytes)
    task = Task(positions=ceil_div(positions, task_positions))

    def copies(operand: Operand, start: Extent) -> Stage:
        part, count = flat(operand), operand.shape[1]

        def copy(at: At) -> Expr:
            position = task.positions * lowered(task_positions) + at.position
            own = part(offset=position * lowered(count) + at.channel)
            joined = whole(offset=position * lowered(channels) + lowered(start) + at.channel)
            target, source = (own, joined) if problem.backward else (joined, own)
            return only_if(position < lowered(positions), put(target, source, streamed=streamed))

        return stage(f"{operand.name}_copies", {"position": task_positions, "channel": count}, copy)

    launch = Launch(task, *map(copies, problem.parts, starts))
    schedule_elementwise(launch, machine.lanes(item_bytes), _MAX_UNROLLED_VECTORS)
    return [launch]
