"""The schedule of the memory-bound operators: each task runs all the stages of one tile."""

from collections.abc import Sequence
from typing import Any

from tvm.s_tir import Schedule

from tvm_ops.kernels.tiled.tiling import W
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.schedules import loops

_TASK_LOOPS, _TILE_LOOPS = 5, 4
_MAX_UNROLLED, _MAX_STATEMENTS = 8, 72  # in one loop and in one reduction; they bound the compile time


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
        copies = ceil_div(nest.width, register)
        if tiles.tiling.lane_axis == W and _extent(schedule, vectors) <= _MAX_UNROLLED:
            schedule.unroll(vectors)  # padding and lane patterns then become constants
            copies *= _extent(schedule, vectors)
        for name, axes in reversed(nest.reductions):
            own_lanes, *taps = loops.place(schedule, name, vectors, axes + 1)
            schedule.reorder(*taps, own_lanes)
            _in_registers(schedule, own_lanes, register)
            _unroll_taps(schedule, taps, copies)
        _in_registers(schedule, lanes, register)
    for nest in tiles.nests:
        for name, axes in nest.reductions:
            schedule.decompose_reduction(name, schedule.get_loops(name)[-axes - 2])


def _in_registers(schedule: Schedule, lanes: loops.Loop, register: int) -> None:
    extent = _extent(schedule, lanes)
    loops.registers(schedule, *schedule.split(lanes, [None, extent if extent % register else register]))


def _unroll_taps(schedule: Schedule, taps: Sequence[loops.Loop], copies: int) -> None:
    """An unrolled tap has load instructions of its own, whose constant stride the hardware prefetches."""
    for tap in reversed(taps):
        copies *= _extent(schedule, tap)
        if _extent(schedule, tap) > _MAX_UNROLLED or (copies > _MAX_STATEMENTS and tap is not taps[-1]):
            return
        schedule.unroll(tap)


def _extent(schedule: Schedule, loop: loops.Loop) -> int:
    return int(schedule.get(loop).extent)
