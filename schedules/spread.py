"""The schedule of an adaptive average's gradient by spreading."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import in_vectors, loops_of, place, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.spread.compute import Spread


def schedule_spread(spread: Spread) -> None:
    schedule = spread.launch.schedule
    result = loops_of(schedule, spread.result)
    shares = place(schedule, spread.shares, result.line)
    schedule.reorder(shares.tap_d, shares.tap_h, shares.window)
    in_vectors(schedule, shares.window, spread.share_lanes)
    schedule.unroll(loops_of(schedule, spread.bounds).entry)
    schedule.vectorize(result.lane)
    zero_before(schedule, spread.shares, shares.tap_d)
