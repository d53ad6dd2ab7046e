"""The cost of pooling in strips, on the scale of tiled pooling's."""

import math

from tvm_ops.kernels.algorithm import Estimate
from tvm_ops.kernels.conv.costs import overflow
from tvm_ops.kernels.pool_strips.tiling import PoolStripTiling
from tvm_ops.problem.sizes import ceil_div

_MOST_TERMS = 160  # of a register tile, which bounds the time to compile it
_INSTRUCTIONS_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE = 3, 8, 16
_TILE_INSTRUCTIONS, _ROW_INSTRUCTIONS, _TASK_CYCLES = 10, 8, 200
_RUN_CYCLES = 150  # until the hardware fetches ahead again, where a block cuts a row of x
_HIDDEN_ARITHMETIC, _HIDDEN_WAIT = 0.8, 0.4
_WINDOW_INSTRUCTIONS = 7  # to load a gradient and 64-bit indices, and to narrow those


def _tile_instructions(tiling: PoolStripTiling) -> float | None:
    """None if the tile does not fit in the registers."""
    (depth, height, width), machine, each = tiling.sweeps, tiling.machine, tiling.vector_registers
    results, rows = math.prod(tiling.tile), tiling.rows * depth.axis.kernel / depth.phases
    if tiling.problem.backward:
        # Beside the sums: each one's own index, and a window's index and gradient with a mask.
        registers = results * (each + 1) + 3 * each
        terms = (
            tiling.lines * tiling.positions * math.prod(sweep.axis.kernel for sweep in (depth, height, width))
        )
        # A term's comparison, mask and addition wait for each other, and go at one a cycle.
        matching = terms / depth.phases * (3 - machine.has_mask_registers) * _INSTRUCTIONS_PER_CYCLE
        vector = matching + rows * tiling.cells * _WINDOW_INSTRUCTIONS
    else:
        registers = tiling.cells * each + 3
        # A maximum that keeps NaN is three instructions, which wait for each other.
        vector = (rows * tiling.cells + results * (width.taps - 1)) * (
            4 if tiling.problem.kind == "max" else 1.5
        )
    too_large = registers > machine.registers or results * tiling.rows * width.taps > _MOST_TERMS
    if too_large and tiling.lines * tiling.positions > 1:
        return None
    return (vector + results) * each + rows * _ROW_INSTRUCTIONS + _TILE_INSTRUCTIONS


def estimate_strips(tiling: PoolStripTiling) -> Estimate | None:
    problem, (depth, height, width), tasks = tiling.problem, tiling.sweeps, float(tiling.tasks)
    if (instructions := _tile_instructions(tiling)) is None:
        return None
    lines, strips = ceil_div(height.positions, tiling.lines), ceil_div(width.positions, tiling.positions)
    tiles = math.prod(map(float, (problem.batch, depth.target, lines, strips, tiling.vectors)))
    blocks = float(tiling.grid["block_h"]), float(tiling.grid["block_w"])
    # Neighbouring blocks both read the cells between them, and the next task any planes that L2 has dropped.
    share = math.prod(
        min(1.0, sweep.span(float(sweep.positions) / count) / float(sweep.source))
        for sweep, count in zip((height, width), blocks, strict=True)
    )
    source = sum(float(operand.nbytes) for operand in problem.inputs)
    plane = share * source / float(problem.batch * depth.source)
    dropped = max(0, depth.taps - depth.step) * overflow(plane * (depth.taps + 1), tiling.machine.l2_bytes)
    again = max(0.0, tasks * plane * (min(depth.step, depth.taps) + dropped) - source)
    # Where the source comes from memory, prefetches shorten the wait and let most arithmetic run during it.
    hidden = tiling.prefetched * overflow(source, tiling.machine.last_level_bytes)
    waiting = 1 - tiling.prefetched * overflow(source, tiling.machine.last_level_bytes / 2) * _HIDDEN_WAIT
    rows = math.prod(map(float, (problem.batch, *problem.sizes[0][:2])))
    cycles = {
        "arithmetic": tiles * instructions / _INSTRUCTIONS_PER_CYCLE * (1 - hidden * _HIDDEN_ARITHMETIC)
        + tasks * _TASK_CYCLES,
        "runs": rows * (blocks[1] - 1) * _RUN_CYCLES,
        "memory": problem.nbytes / _MEMORY_BYTES_PER_CYCLE * waiting + again / _L3_BYTES_PER_CYCLE,
    }
    return Estimate(tiling.tasks, cycles)
