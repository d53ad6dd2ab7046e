"""The schedule of an adaptive average's gradient by spreading."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import loops_of, reduce_in_vectors

if TYPE_CHECKING:
    from tvm_ops.kernels.spread.compute import Spread


def schedule_spread(spread: Spread) -> None:
    schedule = spread.launch.schedule
    schedule.unroll(loops_of(schedule, spread.bounds).entry)
    schedule.vectorize(loops_of(schedule, spread.result).lane)
    reduce_in_vectors(schedule, spread.shares, spread.share_lanes, "window")
