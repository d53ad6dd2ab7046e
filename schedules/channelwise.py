"""The schedules of channel sums and of reordering."""

from collections.abc import Sequence
from typing import Any

from tvm.s_tir import Schedule

from tvm_ops.kernels.sums.tiling import ROWS_TOGETHER
from tvm_ops.schedules import loops


def schedule_channel_sum(operands: Sequence[Any], result: Any) -> Schedule:
    """One parallel loop leaves a partial sum for each task. A second adds them up, if there are several."""
    schedule = loops.start(operands, [result])
    *tiles, vector, lanes = schedule.get_loops("result")
    loops.parallel(schedule, tiles)
    (part,) = loops.accumulate(schedule, "total", vector, 1, 1)
    schedule.vectorize(lanes)

    if int(schedule.get(part).extent) == 1:
        schedule.compute_at("partial", tiles[-1], preserve_unit_loops=True)
    *tasks, _, lanes = schedule.get_loops("partial")
    if int(schedule.get(part).extent) > 1:
        loops.parallel(schedule, tasks)
    schedule.vectorize(lanes)
    vector, lanes, turn = loops.place(schedule, "lanes", tasks[-1], 3)
    schedule.reorder(turn, vector, lanes)
    schedule.vectorize(lanes)
    vector, lanes, row = loops.place(schedule, "blocks", turn, 3)
    rows, together = schedule.split(row, [None, ROWS_TOGETHER])
    schedule.reorder(rows, vector, together, lanes)
    loops.registers(schedule, together, lanes)
    for name, loop in (("total", part), ("blocks", rows), ("lanes", turn)):
        schedule.decompose_reduction(name, loop)
    return schedule


def schedule_reorder(
    operands: Sequence[Any], parts: Sequence[Any], transposing: bool, register: int
) -> Schedule:
    """Each part is indexed by task, then by the source's contiguous axis, then by the result's."""
    schedule = loops.start(operands, parts)
    for part in parts:
        *tasks, rows, columns = schedule.get_loops(part.name)
        loops.parallel(schedule, tasks)
        extent = int(schedule.get(columns).extent)
        if not transposing:
            schedule.vectorize(
                schedule.split(columns, [None, register if extent % register == 0 else extent])[1]
            )
            continue
        width = register if extent % register == 0 else extent
        vectors, lanes = schedule.split(columns, [None, width])
        if int(schedule.get(rows).extent) % loops.TRANSPOSED_ROWS == 0:
            quads, rows = schedule.split(rows, [None, loops.TRANSPOSED_ROWS])
            schedule.reorder(quads, vectors, rows)
            loops.transposed(schedule, rows, lanes)
        else:
            schedule.vectorize(lanes)
    return schedule
