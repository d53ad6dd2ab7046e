"""The schedule of sampling by a grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.loops import Loop, extent_of, in_vectors, loops_of, place, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.axes import Stage
    from tvm_ops.kernels.stages.launch import Launch

_MOST_UNROLLED = 8  # corners: all those of a trilinear blend


def _unroll_innermost(schedule: Schedule, taps: Sequence[Loop]) -> None:
    unrolled = 1.0
    for loop in reversed(taps):
        if (unrolled := unrolled * extent_of(schedule, loop)) <= _MOST_UNROLLED:
            schedule.unroll(loop)


def schedule_grid_sample(launch: Launch, tables: Sequence[Stage], sums: Stage, lanes: int) -> None:
    schedule = launch.schedule
    for table in tables:  # the taps of a position share their loads
        *taps, position = loops_of(schedule, table).values()
        schedule.reorder(in_vectors(schedule, position, lanes), *taps)
        _unroll_innermost(schedule, taps)
    result = loops_of(schedule, launch.results[0])
    loops = place(schedule, sums, result.vector)
    taps = [loops[axis] for axis in sums.over]
    schedule.reorder(*taps, loops.lane)
    _unroll_innermost(schedule, taps)
    schedule.vectorize(loops.lane)
    schedule.vectorize(result.lane)
    zero_before(schedule, sums, taps[0])
