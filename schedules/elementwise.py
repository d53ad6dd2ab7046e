"""The schedule of an elementwise formula or a copy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import loops_of

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch


def schedule_elementwise(launch: Launch) -> None:
    """Nothing is unrolled: a formula may be long, and the core overlaps its turns by itself."""
    launch.schedule.vectorize(loops_of(launch.schedule, launch.results[0]).lane)
