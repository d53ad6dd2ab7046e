"""What the memory-bound algorithms share: the choice of a tile, and its cost."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm_ops.kernels.algorithm import Choices, Estimate, streamed_if_over
from tvm_ops.kernels.tiled.tiling import MAX_PHASES, C, D, Extents, H, Tiling, W
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand, Problem
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import capped, ceil_div, divides, is_open, round_up, usual

Work = tuple[Extents, float]  # and the cycles for each of its registers; a list has the result first

ENOUGH_TASKS = 128  # two for each of 64 cores
_LEAST_TILE_BYTES = 4096  # under this, a task costs more to start than to run
_TASK_CYCLES, _RUN_CYCLES = 200, 60  # to start a task, and a new contiguous run of memory
_LARGE_SAVING = 0.8
_MAX_STAGE_BYTES = 16 << 20
_PAGE_BYTES = 4096
_WIDEST_REGISTERS = 8  # half of AVX2's
TILE_KNOBS = ("tile_kib", "lanes", "sliced", "streamed")


def cached_traffic(machine: Machine) -> int:
    """Past this many bytes read and written, little of a result is still cached for the next kernel."""
    return machine.streamed_bytes * 3 // 2


def stream_choices(problem: Problem, machine: Machine) -> tuple[int, ...]:
    """Streaming stores must fill whole cache lines, which rows of whole registers do."""
    result = problem.outputs[0]
    row = result.memory_shape[-1]
    if not (is_open(row) or divides(8, row)) or result.dtype not in ("float32", "float64"):
        return (0,)
    return streamed_if_over(problem.nbytes, cached_traffic(machine))


def streaming(problem: Problem, machine: Machine, knobs: Knobs, row_axes: int = 1) -> Any:
    """When a kernel streams its result, which in NCDHW it writes in rows of that many axes."""
    from tvm_ops.kernels.stages.markers import outgrows

    result = problem.outputs[0]
    row = math.prod(result.shape[-row_axes:]) * item_bytes(result) if result.layout == "NCDHW" else 0
    return bool(knobs["streamed"]) and outgrows(problem.nbytes, cached_traffic(machine), row)


def tile_choices(
    problem: Problem, machine: Machine, kib: int, lanes: int = 64, sliced: bool = False
) -> Choices:
    """The knobs of every tiled algorithm, with their usual values first.

    tile_kib bounds a stage and lanes a vector. With sliced, a channels-last tile may take only some channels.
    """
    result = problem.outputs[0]
    choices = {
        "tile_kib": (kib, 8, 16, 32, 64, 128, 256),
        "lanes": (lanes, 16, 32, 64),
        "sliced": (int(sliced), 0, 1) if result.layout == "NDHWC" else (0,),
        "streamed": stream_choices(problem, machine),
    }
    return {knob: tuple(dict.fromkeys(values)) for knob, values in choices.items()}


def item_bytes(operand: Operand) -> int:
    """Of the type that the operand is computed in."""
    return 8 if operand.dtype == "float64" else 4


def fit_tile(
    result: Operand,
    machine: Machine,
    knobs: Knobs,
    stages: Callable[[Tiling], list[Work]],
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
    best = Tiling(batch, tuple(whole), (), lane_axis, register, widest, order)
    steps = [
        capped(period, size) if period <= MAX_PHASES else 1
        for period, size in zip(periods, whole, strict=True)
    ]
    steps[lane_axis] = block or best.width(whole[lane_axis], periods[lane_axis])
    if is_open(whole[C]):  # a constant tile would be mostly empty for few channels
        steps[C] = whole[C]
    best, budget = replace(best, tile=tuple(steps)), knobs["tile_kib"] << 10

    def doubled(axis: int) -> Tiling:
        tile, count = list(best.tile), ceil_div(best.counts[axis], 2)
        tile[axis] = 2 * tile[axis] if is_open(count) else round_up(ceil_div(whole[axis], count), steps[axis])
        return replace(best, tile=tuple(tile))

    def stage_bytes(tiling: Tiling) -> list[float]:
        return [math.prod(map(float, extents)) * item_bytes(result) for extents, _ in stages(tiling)]

    def fits(tiling: Tiling) -> bool:
        sizes = stage_bytes(tiling)
        if max(sizes) <= budget and (tiling.tasks >= ENOUGH_TASKS or max(sizes) <= _LEAST_TILE_BYTES):
            return True
        # Tiles smaller than a window repeat its work. Ending that is worth having fewer tasks.
        return max(sizes[1:], default=0) <= reach and cycles(tiling) < _LARGE_SAVING * cycles(best)

    def cycles(tiling: Tiling) -> float:
        work = stage_cycles(tiling, stages(tiling)) * _live_share(tiling)
        return work + _RUN_CYCLES * _runs(tiling, result.layout)

    # The hardware prefetches the rest of a page, so a tile that skipped it would fetch it in vain.
    run = (
        1
        if block or knobs["sliced"]
        else min(_PAGE_BYTES // 2 // item_bytes(result), usual(whole[lane_axis]))
    )
    while float(best.tile[lane_axis]) < run and max(stage_bytes(doubled(lane_axis))) <= 4 * budget:
        best = doubled(lane_axis)
    reach = min(
        max(budget, 8 * max(stage_bytes(best))), _MAX_STAGE_BYTES
    )  # room for a tile as large as a window
    while larger := [
        tiling
        for axis in range(4)
        if float(best.tile[axis]) < float(whole[axis]) and fits(tiling := doubled(axis))
    ]:
        best = min(larger, key=cycles)
    return best


def _live_share(tiling: Tiling) -> float:
    """Of a tile's rows, since those past an open size are skipped. Else planes would be cut into shreds."""
    axes = [axis for axis in (D, H) if tiling.lane_axis == W and is_open(tiling.whole[axis])]
    return math.prod(tiling.whole[axis] / (float(tiling.counts[axis]) * tiling.tile[axis]) for axis in axes)


def _runs(tiling: Tiling, layout: str) -> float:
    """How many contiguous runs of memory the tiles make in all."""
    run = CHANNEL_BLOCKS.get(layout, 1)
    for axis in (C, W, H, D) if layout == "NDHWC" else (W, H, D):
        run *= min(usual(tiling.tile[axis]), usual(tiling.whole[axis]))
        if float(tiling.tile[axis]) < float(tiling.whole[axis]):
            break
    return math.prod(map(float, (tiling.batch, *tiling.whole))) / run


def stage_cycles(tiling: Tiling, stages: list[Work]) -> float:
    def registers(extents: Extents) -> int:
        row = usual(extents[tiling.lane_axis])
        return math.prod(map(usual, extents)) // row * ceil_div(row, tiling.register)

    return tiling.tasks * (_TASK_CYCLES + sum(registers(extents) * cycles for extents, cycles in stages))


def estimate_tiles(problem: Problem, tiling: Tiling, stages: list[Work]) -> Estimate:
    return Estimate(tiling.tasks, {"arithmetic": stage_cycles(tiling, stages), "memory": problem.nbytes / 8})
