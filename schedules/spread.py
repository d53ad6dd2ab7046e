"""The schedule of an adaptive average's gradient by spreading."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import in_vectors, loops_of, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.spread.compute import Spread


def schedule_spread(spread: Spread) -> None:
    schedule = spread.launch.schedule
    shares = loops_of(schedule, spread.shares)
    schedule.reorder(shares.tap_d, shares.tap_h, shares.window)
    in_vectors(schedule, shares.window, spread.share_lanes)
    schedule.unroll(loops_of(schedule, spread.bounds).entry)
    schedule.vectorize(loops_of(schedule, spread.result).lane)
    zero_before(schedule, spread.shares, shares.tap_d)
