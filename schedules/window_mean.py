"""The schedule of a running mean of windows. A vector holds cells of a row, reversed if x is flipped."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import loops_of

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.launch import Launch


def schedule_window_mean(launch: Launch) -> None:
    for stage in launch.results:
        launch.schedule.vectorize(loops_of(launch.schedule, stage).lane)
