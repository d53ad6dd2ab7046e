"""What the memory-bound algorithms share: the choice of a tile, and its cost."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm_ops.kernels.algorithm import Choices, Estimate
from tvm_ops.kernels.tiled.tiling import MAX_PHASES, C, D, Extents, H, Tiling, W
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand, Problem
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div, round_up

Stage = tuple[Extents, float]  # and the cycles for each of its registers; a list has the result first

ENOUGH_TASKS = 128  # two for each of 64 cores
_LEAST_TILE_BYTES = 4096  # under this, a task costs more to start than to run
_TASK_CYCLES, _RUN_CYCLES = 200, 60  # to start a task, and a new contiguous run of memory
_STREAMED_TRAFFIC = 24 << 20  # past this, little of a result is still cached when the next kernel reads it
_LARGE_SAVING = 0.8
_MAX_STAGE_BYTES = 16 << 20
_PAGE_BYTES = 4096
_WIDEST_REGISTERS = 8  # half of AVX2's


def stream_choices(problem: Problem) -> tuple[int, ...]:
    """Streaming stores must fill whole cache lines, which rows of whole registers do."""
    result = problem.outputs[0]
    if result.memory_shape[-1] % 8 or result.dtype not in ("float32", "float64"):
        return (0,)
    return (1, 0) if problem.nbytes > _STREAMED_TRAFFIC else (0, 1)


def tile_choices(problem: Problem, kib: int, lanes: int = 64, sliced: bool = False) -> Choices:
    """The knobs of every tiled algorithm, with their usual values first.

    tile_kib bounds a stage and lanes a vector. With sliced, a channels-last tile may take only some channels.
    """
    result = problem.outputs[0]
    choices = {
        "tile_kib": (kib, 8, 16, 32, 64, 128, 256),
        "lanes": (lanes, 16, 32, 64),
        "sliced": (int(sliced), 0, 1) if result.layout == "NDHWC" else (0,),
        "stream": stream_choices(problem),
    }
    return {knob: tuple(dict.fromkeys(values)) for knob, values in choices.items()}


def item_bytes(operand: Operand) -> int:
    """Of the type that the operand is computed in."""
    return 8 if operand.dtype == "float64" else 4


def fit_tile(
    result: Operand,
    machine: Machine,
    knobs: Knobs,
    stages: Callable[[Tiling], list[Stage]],
    periods: Sequence[int] = (1, 1, 1, 1),
    shares_planes: bool = False,
) -> Tiling:
    """Doubles a tile along whichever axis saves most cycles, while its largest stage fits the budget."""
    stages = functools.cache(stages)
    batch, *whole = result.shape
    lane_axis = W if result.layout == "NCDHW" else C
    register = machine.lanes(item_bytes(result))
    widest = min(max(knobs["lanes"], register), _WIDEST_REGISTERS * register)
    if block := CHANNEL_BLOCKS.get(result.layout):
        widest, register = block, min(block, register)
    # Where tiles share planes, depth comes last, so that the next task finds those in the cache.
    spatial = (H, W, D) if shares_planes else (D, H, W)
    order = (*spatial, C) if result.layout == "NDHWC" else (C, *spatial)
    best = Tiling(batch, tuple(whole), (), lane_axis, register, widest, order, bool(knobs["stream"]))
    steps = [
        min(period, size) if period <= MAX_PHASES else 1 for period, size in zip(periods, whole, strict=True)
    ]
    steps[lane_axis] = block or best.width(whole[lane_axis], periods[lane_axis])
    best, budget = replace(best, tile=tuple(steps)), knobs["tile_kib"] << 10

    def doubled(axis: int) -> Tiling:
        tile, count = list(best.tile), ceil_div(best.counts[axis], 2)
        tile[axis] = round_up(ceil_div(whole[axis], count), steps[axis])
        return replace(best, tile=tuple(tile))

    def stage_bytes(tiling: Tiling) -> list[int]:
        return [math.prod(extents) * item_bytes(result) for extents, _ in stages(tiling)]

    def fits(tiling: Tiling) -> bool:
        sizes = stage_bytes(tiling)
        if max(sizes) <= budget and (tiling.tasks >= ENOUGH_TASKS or max(sizes) <= _LEAST_TILE_BYTES):
            return True
        # Tiles smaller than a window repeat its work. Ending that is worth having fewer tasks.
        return max(sizes[1:], default=0) <= reach and cycles(tiling) < _LARGE_SAVING * cycles(best)

    def cycles(tiling: Tiling) -> float:
        return stage_cycles(tiling, stages(tiling)) + _RUN_CYCLES * _runs(tiling, result.layout)

    # The hardware prefetches the rest of a page, so a tile that skipped it would fetch it in vain.
    run = 1 if block or knobs["sliced"] else min(_PAGE_BYTES // 2 // item_bytes(result), whole[lane_axis])
    while best.tile[lane_axis] < run and max(stage_bytes(doubled(lane_axis))) <= 4 * budget:
        best = doubled(lane_axis)
    reach = min(
        max(budget, 8 * max(stage_bytes(best))), _MAX_STAGE_BYTES
    )  # room for a tile as large as a window
    while larger := [tiling for axis in range(4) if best.counts[axis] > 1 and fits(tiling := doubled(axis))]:
        best = min(larger, key=cycles)
    return best


def _runs(tiling: Tiling, layout: str) -> float:
    """How many contiguous runs of memory the tiles make in all."""
    run = CHANNEL_BLOCKS.get(layout, 1)
    for axis in (C, W, H, D) if layout == "NDHWC" else (W, H, D):
        run *= min(tiling.tile[axis], tiling.whole[axis])
        if tiling.counts[axis] > 1:
            break
    return tiling.batch * math.prod(tiling.whole) / run


def stage_cycles(tiling: Tiling, stages: list[Stage]) -> float:
    def registers(extents: Extents) -> int:
        row = extents[tiling.lane_axis]
        return math.prod(extents) // row * ceil_div(row, tiling.register)

    return tiling.tasks * (_TASK_CYCLES + sum(registers(extents) * cycles for extents, cycles in stages))


def estimate_tiles(
    problem: Problem, tiling: Tiling, stages: list[Stage], knobs: Knobs, usual: Choices
) -> Estimate:
    """Only timings tell the values of tile_choices apart, so any but the usual ones are charged double."""
    cycles = {"arithmetic": stage_cycles(tiling, stages), "memory": problem.nbytes / 8}
    unusual = any(knobs[knob] != values[0] for knob, values in usual.items())
    return Estimate(tiling.tasks, cycles | {"unusual tile": unusual * sum(cycles.values())})
