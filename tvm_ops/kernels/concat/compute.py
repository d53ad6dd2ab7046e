"""Concatenation along the channels, and its gradient."""

import itertools
import math

from tvm_ops.kernels.stages.axes import At, Stage, Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, lowered, only_if, put
from tvm_ops.kernels.stages.views import flat
from tvm_ops.problem.base import Operand
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.sizes import Extent, ceil_div


def concat_launch(problem: Concat, task_positions: Extent, streamed: Expr) -> Launch:
    """A task copies each part in turn, at positions few enough to stay in the cache."""
    whole, positions = flat(problem.whole), problem.batch * math.prod(problem.size)
    *starts, channels = (0, *itertools.accumulate(problem.channels))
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

    return Launch(task, *map(copies, problem.parts, starts))
