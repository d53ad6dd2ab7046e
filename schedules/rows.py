"""The schedules of normalisation and concatenation."""

import math
from collections.abc import Sequence
from typing import Any

from tvm.s_tir import Schedule

from tvm_ops.schedules import loops

_MAX_UNROLLED = 4  # vectors; the tables of a wider row would not stay in registers anyway
_MAX_UNROLLED_COPIES = 16
_PARALLEL_FROM = 4096  # cells of a small stage; fewer take less time than waking the threads


def schedule_rows(operands: Sequence[Any], results: Sequence[Any], lanes: int) -> Schedule:
    """For the stages of compute/rows.py, and the small ones between them."""
    schedule = loops.start(operands, results)
    names = [buffer.name for buffer in (*schedule.mod["main"].body.block.alloc_buffers, *results)]
    for name in sorted(set(names) - {"running", "partial", "cells"}):
        extents = [int(schedule.get(loop).extent) for loop in schedule.get_loops(name)]
        if math.prod(extents) >= _PARALLEL_FROM and extents[0] > 1:
            loops.parallel(schedule, schedule.get_loops(name)[:1])
    if "partial" in names:
        _schedule_sums(schedule, lanes)
    if "cells" in names:
        *tasks, _, columns = schedule.get_loops("cells")
        loops.parallel(schedule, tasks)
        _vectorize(schedule, columns, lanes, _MAX_UNROLLED)
    return schedule


def _schedule_sums(schedule: Schedule, lanes: int) -> None:
    *tasks, _, columns = schedule.get_loops("partial")
    loops.parallel(schedule, tasks)
    _vectorize(schedule, columns, lanes)
    which, columns, turn = loops.place(schedule, "running", tasks[-1], 3)
    vectors, lane = schedule.split(columns, [None, lanes])
    schedule.reorder(turn, vectors, which, lane)
    loops.registers(schedule, which, lane)
    if int(schedule.get(vectors).extent) <= _MAX_UNROLLED // 2:  # two sums, each twice as wide
        schedule.unroll(vectors)
    schedule.decompose_reduction("running", turn)

    _, which, columns, part = schedule.get_loops("columns")
    schedule.reorder(part, which, columns)
    _vectorize(schedule, columns, lanes)
    schedule.decompose_reduction("columns", part)


def schedule_concat(operands: Sequence[Any], results: Sequence[Any], lanes: int) -> Schedule:
    schedule = loops.start(operands, results)
    task, _, channels = schedule.get_loops("copies")
    loops.parallel(schedule, [task])
    _vectorize(schedule, channels, lanes, _MAX_UNROLLED_COPIES)
    return schedule


def _vectorize(schedule: Schedule, loop: loops.Loop, lanes: int, most_unrolled: int = 0) -> None:
    vectors, lane = schedule.split(loop, [None, lanes])
    schedule.vectorize(lane)
    if int(schedule.get(vectors).extent) <= most_unrolled:
        schedule.unroll(vectors)
