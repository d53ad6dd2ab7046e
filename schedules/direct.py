"""Schedules of the direct forward and data contractions."""

from tvm.s_tir import Schedule

from tvm_ops.kernels.direct.gather import DirectCompute
from tvm_ops.schedules.loops import (
    Loop,
    accumulate,
    fetch_under,
    parallel,
    place,
    registers,
    start,
    transposed,
)
from tvm_ops.schedules.staging import stage_in


def schedule_pack(compute: DirectCompute) -> Schedule:
    status = [] if compute.status is None else [compute.status]
    schedule = start([compute.operands.weight, compute.operands.packed, *status], [compute.pack])
    loops = schedule.get_loops("pack")
    parallel(schedule, loops[:3])
    registers(schedule, *loops[-2:])
    return schedule


def _turn(schedule: Schedule, compute: DirectCompute, loops: list[Loop]) -> list[Loop]:
    """Writes a block's sums through a buffer. Returns that buffer's loops, in the order of the sums' axes."""
    tiling, (*rows, w, filters) = compute.tiling, loops[8:]
    block = place(schedule, "block", loops[7], 3)
    if tiling.geometry.target.planar:
        quads, quad = schedule.split(filters, [None, 4 if tiling.across != "width" else 1])
        vectors, lanes = schedule.split(w, [None, tiling.turn_lanes])
        schedule.reorder(quads, *rows, vectors, quad, lanes)
        transposed(schedule, quad, lanes)
    else:
        quads, quad = schedule.split(w, [None, 4])
        vectors, lanes = schedule.split(filters, [None, compute.channel_lanes])
        schedule.reorder(quads, vectors, quad, lanes)
        transposed(schedule, quad, lanes)

    by_filter = tiling.across == "width"
    filters, positions, phase = block if by_filter else (block[2], *block[:2])
    tile, column, filter_lane = schedule.split(filters, [None, tiling.columns, tiling.filter_lanes])
    position_tile, row, width_lane = schedule.split(positions, [None, tiling.rows, tiling.width_lanes])
    unit, lane = (filter_lane, width_lane) if by_filter else (width_lane, filter_lane)
    schedule.reorder(tile, position_tile, phase, unit, row, column, lane)
    return [tile, position_tile, phase, row, column, lane]


def schedule_run(compute: DirectCompute) -> Schedule:
    """A task stages its patch once. Each register tile then sums over all taps and channels."""
    tiling = compute.tiling
    schedule = start(compute.operands.tensors, [compute.result])
    loops = schedule.get_loops("result")
    parallel(schedule, loops[:6])
    tile, position_tile, phase, *register_tile = (
        _turn(schedule, compute, loops) if tiling.turned else loops[8:]
    )
    innermost = phase
    if tiling.filters_inner:
        # The source stays in L1 and the weights stream past it, rather than the reverse.
        schedule.reorder(position_tile, phase, tile)
        innermost = tile
    sums = accumulate(schedule, "sums", innermost, 3, 4)
    if tiling.across == "width":  # so that each filter's cache lines are written whole
        schedule.reorder(register_tile[1], register_tile[0])
    registers(schedule, *register_tile)
    fetch_under(schedule, compute.fetches, innermost)
    for loop in sums[len(sums) - tiling.unrolled :]:
        schedule.unroll(loop)
    if tiling.staged:
        stage_in(schedule, compute.patch.staged, loops[5], tiling.item_bytes)
    schedule.decompose_reduction("sums", sums[0])
    return schedule
