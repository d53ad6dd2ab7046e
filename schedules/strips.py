"""Schedules of the convolutions that go by strips."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.conv import schedule_borders, schedule_collection, schedule_moments
from tvm_ops.schedules.loops import Loop, fetch_under, loops_of, place, registers, tabulate, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.strips.gather import StripGather
    from tvm_ops.kernels.strips.gradient import StripGradient
    from tvm_ops.kernels.strips.rows import Rows


def _load(schedule: Schedule, rows: Rows, row: Loop, strip: Loop) -> None:
    """The masks of a strip serve all of its rows."""
    cells = place(schedule, rows.cells, row)
    registers(schedule, cells.cell, cells.lane)
    for table in (rows.live, rows.offsets):
        schedule.unroll(place(schedule, table, strip).cell)


def schedule_gather(gather: StripGather) -> None:
    """Channels are the innermost of a task's loops, so that it goes through memory in order."""
    schedule = gather.launch.schedule
    result = loops_of(schedule, gather.result)
    totals = place(schedule, gather.totals, result.vector)
    fetch_under(schedule, gather.fetches, result.vector)
    sums = place(schedule, gather.sums, result.vector)
    tile = (sums.tap_w, sums.line, sums.turn, sums.target, sums.lane)
    schedule.reorder(sums.tap_d, sums.row, *tile)
    _load(schedule, gather.rows, sums.row, result.vector)
    place(schedule, gather.starts, result.band)
    if gather.tiling.unrolls_rows:
        schedule.unroll(sums.row)
    registers(schedule, *tile)
    for loops in (totals, result):
        registers(schedule, loops.line, loops.target, loops.lane)
    if gather.borders:
        schedule_borders(gather.borders)
    if gather.operands.moments:
        schedule_moments(schedule, gather.operands.moments)
    zero_before(schedule, gather.sums, sums.tap_d)


def schedule_gradient(gradient: StripGradient) -> None:
    schedule = gradient.collection.summing.schedule
    total = place(schedule, gradient.total, schedule_collection(gradient.collection).round)
    schedule.reorder(total.block, *(total[axis] for axis in gradient.total.axes if axis != "round"))
    sums = place(schedule, gradient.sums, total.row_tile)
    tile = (sums.row, sums.position, sums.tap_w, sums.turn, sums.lane)
    schedule.reorder(sums.line, *tile)
    fetch_under(schedule, gradient.fetches, sums.line)
    _load(schedule, gradient.rows, sums.row, total.vector)
    _load(schedule, gradient.grads, sums.line, total.vector)
    registers(schedule, *tile)
    registers(schedule, total.row, total.tap_w, total.turn, total.lane)
    tabulate(schedule, gradient.blocks, total.block)
    zero_before(schedule, gradient.sums, sums.line)
    zero_before(schedule, gradient.total, total.block)
