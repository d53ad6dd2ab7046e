"""The schedule of a launch that only writes: an elementwise formula, or a copy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import in_vectors, loops_of

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch


def schedule_elementwise(launch: Launch, lanes: int = 0, most_unrolled: int = 0) -> None:
    """The last axis of each result is one vector, or is cut into vectors of `lanes`.

    By default nothing is unrolled: a formula may be long, and the core overlaps its turns by itself.
    """
    for result in launch.results:
        *_, last = loops_of(launch.schedule, result).values()
        if lanes:
            in_vectors(launch.schedule, last, lanes, most_unrolled)
        else:
            launch.schedule.vectorize(last)
