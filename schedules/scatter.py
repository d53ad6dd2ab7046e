"""The schedule of compute/scatter.py."""

from collections.abc import Sequence
from typing import Any

from tvm.s_tir import Schedule

from tvm_ops.schedules import loops


def schedule_scatter(operands: Sequence[Any], results: Sequence[Any], register: int) -> Schedule:
    """The additions are scalar. All else is a copy, in vectors along whichever axis is contiguous."""
    schedule = loops.start(operands, results)
    *tasks, rows, lanes = schedule.get_loops(results[0].name)
    loops.parallel(schedule, tasks)
    copies, in_place = [[rows, lanes]], len(results) == 2
    if in_place:
        loops.parallel(schedule, schedule.get_loops("added")[:2])
    else:
        loops.place(schedule, "added", tasks[-1], 3)
        copies.append(loops.place(schedule, "sums", tasks[-1], 2))
    batches, _, channels = schedule.get_loops("added")[-3:]
    schedule.unroll(channels)
    if int(schedule.get(channels).extent) > 1:
        copies += [loops.place(schedule, name, batches, 2) for name in ("where", "grads")]
    for rows, lanes in copies:
        if int(schedule.get(lanes).extent) > 1:
            loops.registers(schedule, *schedule.split(lanes, [None, register]))
        else:
            schedule.reorder(lanes, rows)
            schedule.vectorize(schedule.split(rows, [None, register])[1])
    if not in_place:
        schedule.decompose_reduction("added", batches)
    return schedule
