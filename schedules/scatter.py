"""The schedule of max pooling's gradient by scattering."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.loops import extent_of, fetch_under, in_vectors, loops_of, registers

if TYPE_CHECKING:
    from tvm_ops.kernels.scatter.compute import Scatter
    from tvm_ops.kernels.stages.axes import At


def schedule_scatter(scatter: Scatter) -> None:
    """The additions are scalar. All else is a copy, in vectors along whichever axis is contiguous."""
    first, last = scatter.launches[0].schedule, scatter.launches[-1].schedule
    added = loops_of(last, scatter.added)
    last.unroll(added.channel)
    fetch_under(last, scatter.fetches, added.row)
    for copy in scatter.copies:
        _copy(first, loops_of(first, copy), scatter.register)


def _copy(schedule: Schedule, loops: At, register: int) -> None:
    if extent_of(schedule, loops.channel) > 1:
        registers(schedule, *schedule.split(loops.channel, [None, register]))
    else:
        schedule.reorder(loops.channel, loops.row)
        in_vectors(schedule, loops.row, register)
