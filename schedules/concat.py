"""The schedule of concatenation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import in_vectors, loops_of

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch

_MAX_UNROLLED = 16  # vectors


def schedule_concat(launch: Launch, lanes: int) -> None:
    for copies in launch.results:
        in_vectors(launch.schedule, loops_of(launch.schedule, copies).channel, lanes, _MAX_UNROLLED)
