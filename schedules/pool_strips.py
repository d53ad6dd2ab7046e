"""The schedules of pooling in strips. Channels are a task's innermost loop, so it takes memory in order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm_ops.schedules.loops import fetch_under, loops_of, place, registers, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.pool_strips.forward import PoolStrips
    from tvm_ops.kernels.pool_strips.gradient import GradientOfMaxima


def schedule_forward(pool: PoolStrips) -> None:
    schedule = pool.launch.schedule
    result = loops_of(schedule, pool.result)
    fetch_under(schedule, pool.fetches, result.vector)
    columns = place(schedule, pool.columns, result.vector)
    schedule.reorder(columns.tap_d, columns.row, columns.cell, columns.lane)
    registers(schedule, columns.cell, columns.lane)
    place(schedule, pool.places.starts, result.band)
    schedule.unroll(place(schedule, pool.places.offsets, result.strip).cell)
    registers(schedule, result.line, result.target, result.lane)
    zero_before(schedule, pool.columns, columns.tap_d)


def schedule_gradient(gradient: GradientOfMaxima) -> None:
    schedule = gradient.launch.schedule
    schedule.vectorize(loops_of(schedule, gradient.checked).lane)
    result = loops_of(schedule, gradient.result)
    sums = place(schedule, gradient.sums, result.vector)
    steps = (sums.row, sums.target, sums.tap_w, sums.line, sums.lane)
    schedule.reorder(sums.tap_d, *steps)
    for row in (gradient.where, gradient.grads):
        cells = place(schedule, row, sums.row)
        registers(schedule, cells.cell, cells.lane)
    place(schedule, gradient.places.starts, result.band)
    schedule.unroll(place(schedule, gradient.places.offsets, result.strip).cell)
    registers(schedule, *steps)
    registers(schedule, result.line, result.target, result.lane)
    zero_before(schedule, gradient.sums, sums.tap_d)
