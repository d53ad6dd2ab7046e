"""The schedule of a copy between layouts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import TRANSPOSED_ROWS, extent_of, loops_of, transposed

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch


def schedule_reorder(launch: Launch, transposing: bool, register: int) -> None:
    """Vectors run along the result's contiguous axis, and rows along the source's."""
    schedule, result = launch.schedule, launch.results[0]
    loops, planar = loops_of(schedule, result), next(iter(result.axes)) == "channel"
    rows, columns = (loops.channel, loops.position) if planar else (loops.position, loops.channel)
    extent = extent_of(schedule, columns)
    vectors, lanes = schedule.split(columns, [None, register if extent % register == 0 else extent])
    if transposing and extent_of(schedule, rows) % TRANSPOSED_ROWS == 0:
        quads, rows = schedule.split(rows, [None, TRANSPOSED_ROWS])
        schedule.reorder(quads, *([loops.step] if planar else []), vectors, rows)
        transposed(schedule, rows, lanes)
    else:
        schedule.vectorize(lanes)
