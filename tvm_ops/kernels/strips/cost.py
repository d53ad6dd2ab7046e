"""The cost of a plan in strips, by the causes and weights of the direct algorithms."""

import math

from tvm_ops.kernels.algorithm import Estimate
from tvm_ops.kernels.conv.costs import MAX_THREAD_BYTES, Ledger, overflow
from tvm_ops.kernels.strips.tiling import GatherStrips, GradientStrips, Strips
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import ceil_div, usual

_MOST_UNROLLED = 256  # products and loads in one kernel, which bounds the time to compile it
_L2_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE = 64, 16
_ROW_INSTRUCTIONS, _MASK_INSTRUCTIONS, _STORE_INSTRUCTIONS, _TASK_CYCLES = 8, 8, 4, 100
_INSTRUCTIONS_PER_CYCLE = 4


def _loads(tiling: Strips, cells: int) -> float:
    """A vector that straddles two lines is two loads, and without mask registers its mask is another."""
    size = tiling.lanes * tiling.item_bytes
    straddling = size / LINE_BYTES if tiling.channels % tiling.lanes else 0
    return cells * (1 + straddling + (not tiling.machine.has_mask_registers))


def _charge_rows(
    ledger: Ledger, tiling: Strips, rows: float, sums: int, products: float, loads: float
) -> None:
    """Source rows that a register tile goes through, each with that many products and loads."""
    steps = products / sums
    ledger.sums(rows * steps, sums, 1, loads / steps, tiling.product, scattered=False)
    ledger.charge("loops", rows * _ROW_INSTRUCTIONS / _INSTRUCTIONS_PER_CYCLE)


def _charge_source(ledger: Ledger, tiling: Strips, lines: int, positions: int) -> None:
    """Blocks of that many positions follow each other through the planes."""
    depth, height, width = tiling.depth, tiling.height, tiling.width
    rows, cells = (
        min(sweep.span(count), float(sweep.source)) for sweep, count in ((height, lines), (width, positions))
    )
    blocks = float(
        tiling.problem.batch * ceil_div(height.positions, lines) * ceil_div(width.positions, positions)
    )
    box = (1, tiling.channels, depth.source, rows, cells)
    ledger.traffic("read_in_place", tiling.geometry.source, box, blocks)
    # The planes under a block are read again for the next one, from wherever they have stayed.
    plane = rows * cells * tiling.channels * tiling.item_bytes
    again = blocks * float(depth.target) * max(0, depth.taps - depth.step) * plane
    ledger.charge(
        "l3", overflow(plane * (depth.taps + 1), tiling.machine.l2_bytes) * again / _L3_BYTES_PER_CYCLE
    )


def estimate_gather(tiling: GatherStrips) -> Estimate | None:
    machine, depth, height, width = tiling.machine, tiling.depth, tiling.height, tiling.width
    sums = tiling.lines * tiling.targets * tiling.turns
    weights = width.axis.kernel * tiling.turns  # of one row of the kernel
    unrolled_rows, unrolled_taps = (tiling.source_rows, height.taps) if tiling.lines > 1 else (1, 1)
    unrolled = unrolled_taps * tiling.lines * weights * tiling.positions + unrolled_rows * tiling.cells
    # The cells that one tap reads are held for the next, and the weights of one line for the next.
    held = tiling.cells + tiling.lines * weights if tiling.lines > 1 else tiling.positions + 1
    if sums + held + (not machine.has_fma) > machine.registers or unrolled > _MOST_UNROLLED:
        return None
    ledger = Ledger(machine, tiling.item_bytes, tiling.prefetched)
    bands = ceil_div(height.target, tiling.lines)
    strips = math.prod(map(float, (tiling.problem.batch, depth.target, bands, tiling.row_strips)))
    tiles = strips * tiling.vectors
    kernel_rows = tiles * tiling.lines * depth.axis.kernel / depth.phases * height.axis.kernel / height.phases
    rows = kernel_rows * unrolled_rows / (unrolled_taps * tiling.lines)
    taps = kernel_rows / rows
    loads = _loads(tiling, tiling.cells) + taps * weights
    _charge_rows(ledger, tiling, rows, sums, taps * weights * tiling.positions, loads)
    ledger.charge("l2", rows * tiling.cells * tiling.lanes * tiling.item_bytes / _L2_BYTES_PER_CYCLE / 4)
    instructions = strips * tiling.cells * _MASK_INSTRUCTIONS + tiles * sums * _STORE_INSTRUCTIONS
    ledger.charge("tiles", instructions / _INSTRUCTIONS_PER_CYCLE)
    ledger.charge("tasks", float(tiling.tasks) * _TASK_CYCLES)
    lines = ceil_div(usual(tiling.bands) * tiling.lines, height.phases)
    _charge_source(ledger, tiling, lines, usual(tiling.strips) * tiling.positions)
    target = tiling.geometry.target
    ledger.traffic("stream" if tiling.streamed else "write_in_place", target, target.shape, 1)
    return Estimate(tiling.tasks, ledger.cycles, "direct")


def estimate_gradient(tiling: GradientStrips) -> Estimate | None:
    machine, split, depth, height = tiling.machine, tiling.split, tiling.depth, tiling.height
    row_sums = tiling.width.taps * tiling.turns
    sums, total = tiling.rows * row_sums, tiling.problem.weight.elements * tiling.item_bytes
    if sums + tiling.width.taps + 1 > machine.registers or 3 * total > MAX_THREAD_BYTES:
        return None
    if tiling.rows * (row_sums * tiling.positions + tiling.cells) > _MOST_UNROLLED:
        return None
    ledger = Ledger(machine, tiling.item_bytes, tiling.prefetched)
    strips = math.prod(map(float, (tiling.problem.batch, depth.target, height.target, tiling.row_strips)))
    row_tiles = tiling.vectors * depth.taps * height.taps // tiling.rows
    # A strip of the gradient serves all rows of the tile, from registers as far as they last.
    held = tiling.positions * tiling.turns * (tiling.rows > 1) + tiling.width.taps
    spilled = max(0, sums + held - machine.registers) * (tiling.rows + 1)
    loads = _loads(tiling, tiling.rows * tiling.cells + tiling.positions) + spilled
    _charge_rows(ledger, tiling, strips * row_tiles, sums, sums * tiling.positions, loads)
    blocks = split.tasks * float(split.task_blocks)
    instructions = (tiling.cells + tiling.positions) * _MASK_INSTRUCTIONS
    instructions += row_tiles * (sums * _STORE_INSTRUCTIONS + tiling.rows * _ROW_INSTRUCTIONS * 4)
    ledger.charge("tiles", blocks * instructions / _INSTRUCTIONS_PER_CYCLE)
    ledger.charge("tasks", blocks * _TASK_CYCLES)
    _charge_source(ledger, tiling, tiling.bands, math.ceil(float(tiling.width.positions)))
    ledger.traffic("read_in_place", tiling.geometry.y, tiling.geometry.y.shape, 1)
    ledger.collecting(split, tiling.problem.weight.elements, total / tiling.item_bytes)
    return Estimate(split.tasks, ledger.cycles, "direct_gradient")
