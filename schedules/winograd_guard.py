"""Schedules of what keeps Winograd's algorithm within each window's error bound."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.schedules.loops import in_vectors, loops_of, place, registers, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.winograd.guard import Guard
    from tvm_ops.kernels.winograd.limits import Limits
    from tvm_ops.kernels.winograd.term_by_term import TermByTerm


def schedule_limits(schedule: Schedule, limits: Limits) -> None:
    """`schedule` is that of the tasks that pack."""
    lanes, loops = limits.tiling.lanes, loops_of(schedule, limits.statistics)
    in_vectors(schedule, loops_of(schedule, limits.stored).channel, lanes)
    vector, lane = schedule.split(loops.channel, [None, lanes])
    schedule.reorder(vector, *loops.each("cell"), loops.statistic, lane)
    registers(schedule, loops.statistic, lane)
    zero_before(schedule, limits.statistics, loops.cell_d)

    schedule, loops = limits.launch.schedule, loops_of(limits.launch.schedule, limits.totals)
    schedule.reorder(loops.word, loops.statistic, loops.channel)
    in_vectors(schedule, loops.channel, lanes)
    zero_before(schedule, limits.totals, loops.word)


def schedule_guard(schedule: Schedule, guard: Guard) -> None:
    """`schedule` is that of the tasks that gather."""
    schedule.vectorize(loops_of(schedule, guard.cleared).channel)
    tile = loops_of(schedule, guard.verdict).tile
    schedule.vectorize(place(schedule, guard.largest, tile).channel)
    smallest = place(schedule, guard.smallest, tile)
    schedule.reorder(*smallest.each("probe"), smallest.lane)
    probed = place(schedule, guard.probed, smallest.probe_w)
    schedule.reorder(probed.end, probed.vector, probed.lane)
    schedule.unroll(place(schedule, guard.cells, tile).axis)
    schedule.vectorize(probed.lane)
    schedule.vectorize(smallest.lane)
    zero_before(schedule, guard.probed, probed.end)
    zero_before(schedule, guard.smallest, smallest.probe_d)


def schedule_term_by_term(tile: TermByTerm) -> None:
    """A tap's weights are gathered once for the whole tile, and a band of its rows is summed in registers."""
    schedule = tile.launch.schedule
    schedule.unroll(loops_of(schedule, tile.owners).axis)
    in_vectors(schedule, loops_of(schedule, tile.patch).channel, tile.lanes)
    window = loops_of(schedule, tile.window)
    by_lane = place(schedule, tile.by_lane, window.position_w)
    schedule.reorder(*by_lane.each("tap"), by_lane.vector, by_lane.lane)
    schedule.vectorize(by_lane.lane)
    schedule.vectorize(window.lane)

    result = loops_of(schedule, tile.result)
    total = place(schedule, tile.total, result.phase_w)
    bands, row = schedule.split(total.position_h, [None, tile.band])
    schedule.reorder(*total.each("tap"), total.position_d, bands, row, total.position_w, total.lane)
    sums = place(schedule, tile.sums, bands)
    schedule.reorder(sums.channel, sums.position_h, sums.position_w, sums.lane)
    weights = place(schedule, tile.weights, total.tap_w)
    registers(schedule, sums.position_h, sums.position_w, sums.lane)
    for lanes in (weights.lane, total.lane, result.lane):
        schedule.vectorize(lanes)
    zero_before(schedule, tile.by_lane, by_lane.tap_d)
    zero_before(schedule, tile.sums, sums.channel)
    zero_before(schedule, tile.total, total.tap_d)
