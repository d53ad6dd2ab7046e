"""The schedule of the memory-bound operators: each task runs all the stages of one tile."""

from collections.abc import Sequence
from typing import Any

from tvm.s_tir import Schedule

from tvm_ops.schedules import loops
from tvm_ops.tiling.tiles import W

_TASK_LOOPS, _TILE_LOOPS = 5, 4
_MAX_UNROLLED = 8  # taps or vectors; it bounds the compile time


def schedule_tiles(operands: Sequence[Any], passes: Sequence[Any]) -> Schedule:
    """Each of `passes` is a compute.tiles.Tiles, and becomes one parallel loop."""
    schedule = loops.start(operands, [tiles.nests[-1].tensor for tiles in passes])
    for tiles in passes:
        _schedule_pass(schedule, tiles)
    return schedule


def _schedule_pass(schedule: Schedule, tiles: Any) -> None:
    result, register = tiles.nests[-1], tiles.tiling.register
    tasks = schedule.get_loops(result.tensor.name)[:_TASK_LOOPS]
    loops.parallel(schedule, tasks)
    for nest in reversed(tiles.nests):
        if nest is not result:
            loops.place(schedule, nest.tensor.name, tasks[-1], _TILE_LOOPS)
        vectors, lanes = schedule.split(schedule.get_loops(nest.tensor.name)[-1], [None, nest.width])
        for name, axes in reversed(nest.reductions):
            own_lanes, *taps = loops.place(schedule, name, vectors, axes + 1)
            schedule.reorder(*taps, own_lanes)
            _in_registers(schedule, own_lanes, register)
            _unroll_if_short(schedule, taps[-1])
        if tiles.tiling.lane_axis == W:  # padding and lane patterns then become constants
            _unroll_if_short(schedule, vectors)
        _in_registers(schedule, lanes, register)
    for nest in tiles.nests:
        for name, axes in nest.reductions:
            schedule.decompose_reduction(name, schedule.get_loops(name)[-axes - 2])


def _in_registers(schedule: Schedule, lanes: loops.Loop, register: int) -> None:
    extent = int(schedule.get(lanes).extent)
    loops.registers(schedule, *schedule.split(lanes, [None, extent if extent % register else register]))


def _unroll_if_short(schedule: Schedule, loop: loops.Loop) -> None:
    if int(schedule.get(loop).extent) <= _MAX_UNROLLED:
        schedule.unroll(loop)
