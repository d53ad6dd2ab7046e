"""The schedule of pooling and local response normalisation: a task runs all the stages of one tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm.s_tir import Schedule

from tvm_ops.problem.sizes import ceil_div, is_open
from tvm_ops.schedules.loops import Loop, extent_of, loops_of, place, registers, zero_before

if TYPE_CHECKING:
    from tvm_ops.kernels.tiled.fields import TileStages

_MAX_UNROLLED, _MAX_STATEMENTS = 8, 72  # in one loop and in one reduction; they bound the compile time


def schedule_tile(tile: TileStages) -> None:
    schedule, register, first_taps = tile.launch.schedule, tile.tiling.register, []
    for nest in reversed(tile.nests):
        outer = loops_of(schedule, nest.stage)
        vectors, lanes = schedule.split(outer[tile.lane_axis], [None, nest.width])
        copies, innermost, in_rows = ceil_div(nest.width, register), vectors, tile.lane_axis == "cell_w"
        is_known = not is_open(tile.tiling.whole[-1])
        if in_rows and not is_known and nest.reductions:  # all rows then share a vector's masks
            schedule.reorder(vectors, outer.cell_d, innermost := outer.cell_h)
        elif in_rows and is_known and extent_of(schedule, vectors) <= _MAX_UNROLLED:
            schedule.unroll(vectors)  # padding and lane patterns then become constants
            copies *= extent_of(schedule, vectors)
        for reduction in reversed(nest.reductions):
            loops = place(schedule, reduction, innermost)
            taps = [loops[axis] for axis in reduction.over]
            schedule.reorder(*taps, loops[tile.lane_axis])
            _in_registers(schedule, loops[tile.lane_axis], register)
            _unroll_taps(schedule, taps, copies)
            first_taps.append((reduction, taps[0]))
        _in_registers(schedule, lanes, register)
    for reduction, tap in reversed(first_taps):
        zero_before(schedule, reduction, tap)


def _in_registers(schedule: Schedule, lanes: Loop, register: int) -> None:
    extent = extent_of(schedule, lanes)
    registers(schedule, *schedule.split(lanes, [None, extent if extent % register else register]))


def _unroll_taps(schedule: Schedule, taps: Sequence[Loop], copies: float) -> None:
    """An unrolled tap has load instructions of its own, whose constant stride the hardware prefetches."""
    for tap in reversed(taps):
        copies *= extent_of(schedule, tap)
        if extent_of(schedule, tap) > _MAX_UNROLLED or (copies > _MAX_STATEMENTS and tap is not taps[-1]):
            return
        schedule.unroll(tap)
