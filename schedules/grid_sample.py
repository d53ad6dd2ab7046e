"""The schedule of sampling by a grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import in_vectors, loops_of, place, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.axes import Stage
    from tvm_ops.kernels.stages.launch import Launch

_MOST_UNROLLED = 8  # corners


def schedule_grid_sample(
    launch: Launch, by_axis: Sequence[Stage], by_corner: Sequence[Stage], sums: Stage, lanes: int
) -> None:
    schedule = launch.schedule
    for table in (*by_axis, *by_corner):
        *others, position = loops_of(schedule, table).values()
        vectors = in_vectors(schedule, position, lanes)
        if table in by_axis and others:  # the taps of a position share its loads and its rounding
            schedule.reorder(vectors, *others)
            schedule.unroll(*others)
    result = loops_of(schedule, launch.results[0])
    loops = place(schedule, sums, result.vector)
    taps, unrolled = [loops[axis] for axis in sums.over], 1
    schedule.reorder(*taps, loops.lane)
    for axis in reversed(sums.over):
        if (unrolled := unrolled * sums.over[axis]) <= _MOST_UNROLLED:
            schedule.unroll(loops[axis])
    schedule.vectorize(loops.lane)
    schedule.vectorize(result.lane)
    zero_before(schedule, sums, taps[0])
