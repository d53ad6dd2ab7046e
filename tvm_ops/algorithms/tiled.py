"""What the memory-bound algorithms share: the choice of a tile, and its cost."""

import math
from collections.abc import Callable, Sequence

from tvm_ops.algorithms.base import Choices
from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand, ceil_div, round_up
from tvm_ops.problem.plan import Knobs
from tvm_ops.schedules.machine import Machine
from tvm_ops.tiling.tiles import C, D, Extents, H, Tiling, W

ENOUGH_TASKS = 256  # four for each of 64 cores
_LEAST_TILE_BYTES = 4096  # under this, a task costs more to start than to run
_STREAMED_BYTES = 24 << 20  # a result this large leaves the last cache before anything reads it
_WIDEST_REGISTERS, _WIDEST_LANES = 8, 64  # half of AVX2's registers; a quarter of a page


def tile_choices(result: Operand) -> Choices:
    return {
        "tile_kib": (16, 4, 8, 32, 64, 128),
        "stream": (1, 0) if result.nbytes > _STREAMED_BYTES else (0, 1),
    }


def tile_penalty(knobs: Knobs) -> float:
    """Only timings tell tile sizes apart, so estimates just pull towards the usual one."""
    return 1 + abs(math.log2(knobs["tile_kib"] / 16)) / 4


def item_bytes(operand: Operand) -> int:
    """Of the type that the operand is computed in."""
    return 8 if operand.dtype == "float64" else 4


def fit_tile(
    result: Operand,
    machine: Machine,
    knobs: Knobs,
    footprint: Callable[[Tiling], int],
    periods: Sequence[int] = (1, 1, 1, 1),
    widest: int = _WIDEST_LANES,
    least_channels: int = 1,
) -> Tiling:
    """Grows a tile from its contiguous axis outwards, while its `footprint` in elements fits the budget."""
    batch, *whole = result.shape
    lane_axis = W if result.layout == "NCDHW" else C
    register = machine.lanes(item_bytes(result))
    widest = min(widest, _WIDEST_REGISTERS * register)
    steps, limits = [period if period <= widest else 1 for period in periods], list(whole)
    if block := CHANNEL_BLOCKS.get(result.layout):
        steps[C] = limits[C] = widest = register = block

    def tiling(tile: Sequence[int]) -> Tiling:
        return Tiling(batch, tuple(whole), tuple(tile), lane_axis, register, widest, bool(knobs["stream"]))

    steps[lane_axis] = tiling(whole).width(limits[lane_axis], periods[lane_axis])
    tile = [min(step, limit) for step, limit in zip(steps, limits, strict=True)]
    if least_channels > 1:
        limits[C] = whole[C]
        tile[C] = round_up(least_channels, steps[C])
    budget = knobs["tile_kib"] * 1024 // item_bytes(result)

    def fits(larger: Sequence[int]) -> bool:
        elements = footprint(tiling(larger))
        shared_out = (
            tiling(larger).tasks >= ENOUGH_TASKS or elements * item_bytes(result) <= _LEAST_TILE_BYTES
        )
        return elements <= budget and shared_out

    for axis in (W, H, D, C) if lane_axis == W else (C, W, H, D):
        low, high = ceil_div(tile[axis], steps[axis]), ceil_div(limits[axis], steps[axis])  # in steps
        total = high
        while low < high:
            middle = (low + high + 1) // 2
            if fits([*tile[:axis], middle * steps[axis], *tile[axis + 1 :]]):
                low = middle
            else:
                high = middle - 1
        extent = ceil_div(total, ceil_div(total, low)) * steps[axis]  # the same number of tiles, evenly
        tile[axis] = extent if axis == lane_axis else min(extent, limits[axis])
    return tiling(tile)


def vectors(tiling: Tiling, extents: Extents) -> int:
    """The registers that all tasks fill, for a stage of these extents."""
    row = extents[tiling.lane_axis]
    return tiling.tasks * math.prod(extents) // row * ceil_div(row, tiling.register)
