"""The schedule of compute/scatter.py."""

from collections.abc import Sequence
from typing import Any

from tvm.s_tir import Schedule

from tvm_ops.schedules import loops


def schedule_scatter(operands: Sequence[Any], result: Any, register: int) -> Schedule:
    """Each task clears its sums, adds to them one element at a time, and copies them out."""
    schedule = loops.start(operands, [result])
    *tasks, cells, channels = schedule.get_loops("grad_x")
    loops.parallel(schedule, tasks)
    batches, _, own_channels = loops.place(schedule, "added", tasks[-1], 3)
    schedule.unroll(own_channels)
    planar = int(schedule.get(channels).extent) == 1
    copies = [] if planar else [loops.place(schedule, name, batches, 2) for name in ("where", "grads")]
    for rows, lanes in (*copies, (cells, channels), loops.place(schedule, "sums", tasks[-1], 2)):
        if planar:
            schedule.reorder(lanes, rows)
        loops.registers(schedule, *schedule.split(rows if planar else lanes, [None, register])[planar:])
    schedule.decompose_reduction("added", batches)
    return schedule
