"""The cost of a direct plan."""

import math
from collections.abc import Sequence

from tvm_ops.kernels.algorithm import PACKING_SHARE, Estimate
from tvm_ops.kernels.conv.costs import MAX_THREAD_BYTES, Ledger, fits_registers, overflow
from tvm_ops.kernels.direct.tiling import DirectTiling, GradientTiling
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open, surely, usual

_CACHE_WAY_BYTES = 4096
_PREFETCH_CYCLES, _PREFETCH_ROW_CYCLES = 0.15, 3  # for a prefetch, and for the address of its row
_UNMAPPED_CYCLES = 4  # for a prefetch past an array's end, which may walk the page tables in vain
_MOST_ROWS_IN_LINES = 8  # a larger tile of several lines measures a third slower for each sum
_WHOLE_LINES_SHARE = 0.3  # of the rows that users bring
_MAX_BLOCK_SUM = 1024  # terms that a weight gradient adds in one float32 run


def _loads(tiling: DirectTiling | GradientTiling) -> float:
    """In one step of the sum. Vectors along a row are unaligned."""
    if tiling.across == "groups":
        return tiling.rows * tiling.columns + tiling.columns
    if tiling.across == "width":
        return tiling.rows * 1.5 + tiling.columns
    return tiling.rows + tiling.columns


def _fits(tiling: DirectTiling | GradientTiling, machine: Machine) -> bool:
    return fits_registers(machine, tiling.rows, tiling.columns, tiling.word, tiling.across != "groups")


def _is_box(block: Sequence[int], rows: int) -> bool:
    """Whether every register tile is part of one line of the block, or whole lines of one plane."""
    *_, height, width = block
    return width % rows == 0 or (rows <= _MOST_ROWS_IN_LINES and rows % width == 0 == height * width % rows)


def _live_share(tiling: DirectTiling | GradientTiling, skipping: Sequence[bool], rows: int) -> float:
    """Of the register tiles' steps, where those past the end of some axes are skipped."""
    share, grains = 1.0, (1, 1, 1, rows * tiling.width_lanes)
    for skips, sweep, blocks, block, grain in zip(
        skipping, tiling.geometry.sweeps, tiling.blocks, tiling.spans, grains, strict=True
    ):
        if skips:
            share *= min(1.0, float(ceil_div(sweep.positions, grain)) * grain / (float(blocks) * block))
    return share


def _charge_patch(
    ledger: Ledger, tiling: DirectTiling | GradientTiling, channels: Extent, times: float, copied: float = 1
) -> float:
    """Returns the bytes that one tile of filters reads. `copied` is the share of a row that is staged."""
    geometry, (n, d, h, w) = tiling.geometry, (each.cells for each in tiling.footprints)
    read, copies, slices, times = channels, 1, 1, times * tiling.twins
    if tiling.across == "groups":
        read = ceil_div(tiling.chunk_filters, geometry.target_channels) * channels
        slices, channels = channels, tiling.tile_filters
        regular = tiling.lanes % geometry.target_channels == 0 and geometry.source_channels <= 4
        shuffling = 1 if geometry.source_channels == geometry.target_channels == 1 else 2 if regular else 6
        copies = slices * tiling.chunk_tiles * shuffling
    if tiling.footprints[3].residue_cells and geometry.source.planar:
        copies = min(1 + geometry.sweeps[3].step, 6)
    cause, moves = "read" if tiling.staged else "read_in_place", times * tiling.filled_share
    ledger.traffic(cause, geometry.source, (n, read, d, h, w), moves, tiling.source_per_step)
    if tiling.staged:
        ledger.staging(geometry.source, (n, channels, d, h, w), tiling.planar_patch, times * copies * copied)
    return (
        n
        * d
        * h
        * w
        * float(ceil_div(channels * tiling.twins, tiling.word.size))
        * slices
        * tiling.item_bytes
    )


def estimate_gather(tiling: DirectTiling, machine: Machine) -> Estimate | None:
    geometry, rows, columns, item = tiling.geometry, tiling.rows, tiling.columns, tiling.item_bytes
    target, words = geometry.target, usual(tiling.words)
    open_rows = target.planar and is_open(target.shape[4])  # the kernel then tests them as it runs
    piece, row = (tiling.row_cells, target.shape[4]) if target.planar else (tiling.tile_filters, target.block)
    written = (piece,) if open_rows else (piece, row)
    # A streamed line must be finished before the next is begun, and a transposition writes four at once.
    in_lines = not tiling.turned and all(divides(LINE_BYTES, cells * item) for cells in written)
    if not _fits(tiling, machine) or (tiling.streamed and not in_lines):
        return None
    blocks = math.prod(map(float, tiling.blocks))
    ledger, tasks = Ledger(machine, item, tiling.source_per_tile), blocks * tiling.groups * tiling.chunks
    live = _live_share(tiling, tiling.skipping, rows)
    live_width = _live_share(tiling, [False, False, False, tiling.skipping[3]], rows)
    patch = _charge_patch(ledger, tiling, geometry.source_channels, tasks, live_width)
    patches = patch * (tiling.chunk_tiles if tiling.across == "groups" else 1)
    phases, kernel = math.prod(sweep.phases for sweep in geometry.sweeps), math.prod(geometry.kernel)
    position_tiles = ceil_div(tiling.units, rows)
    tiles = blocks * tiling.groups * tiling.filter_tiles * position_tiles
    steps = tiles * kernel * words * live
    # Read in place, each row of an open size is clamped to it, and so has an address of its own.
    scattered = not _is_box(tiling.unit_block, rows) or (not tiling.staged and is_open(tiling.blocks[3]))
    ledger.sums(steps, rows, columns, _loads(tiling), tiling.word, scattered)

    taps = [sweep.taps for sweep in geometry.sweeps[1:]]
    nest = [words, *taps] if tiling.planar_patch else [*taps, words]
    unrolled = math.prod(nest[4 - tiling.unrolled :])
    loop = next((extent for extent in reversed(nest[: 4 - tiling.unrolled]) if extent > 1), 1)
    if loop == 1 and unrolled > 4:  # with no loop left, LLVM hoists every operand onto the stack
        return None
    ledger.charge("iterations", steps / unrolled * 0.3)
    ledger.charge("loops", steps / unrolled / loop * (3 + scattered * rows / 2))
    # Unrolled taps along W share the source's values, which must then be held.
    if unrolled > nest[3] or (unrolled > 1 and (tiling.planar_patch or words == 1)):
        ledger.charge("spills", steps * max(0, rows * columns + rows + columns - machine.registers) * 0.2)
    ledger.charge("tiles", tiles * phases * (10 + (rows * columns * 1.5 + scattered * rows * 5) * live))
    ledger.charge("tasks", tasks * 100)
    streams = tiling.source_per_step + tiling.fetches_weights
    ledger.charge("per_step_prefetches", steps * streams * _PREFETCH_CYCLES)
    source = geometry.source
    if not tiling.staged and not surely(
        source.shape[1], source.block
    ):  # each run of channels is a stream of its own
        same_sets = divides(_CACHE_WAY_BYTES, source.strides[1] * item)
        ledger.charge("conflicts", steps / source.block * (0.5 + 2 * same_sets))

    # What a register tile streams is in L1, in L2, or further out.
    panel = kernel * words * tiling.tile_filters * item
    under_tile = kernel / phases * words * rows * tiling.width_lanes * item
    weights = panel * (tiling.chunk_tiles if tiling.filters_inner else 1 / phases)
    reused = (
        under_tile * (tiling.chunk_tiles if tiling.across == "groups" else 1)
        if tiling.filters_inner
        else patch
    )
    ledger.charge("l2_weights", overflow(weights + under_tile, machine.l1_bytes) * tiles * panel / 100)
    ledger.charge("l2", overflow(reused, machine.l1_bytes) * tiles * phases * patch / position_tiles / 50)
    ledger.charge("l2_staging", overflow(patches, machine.l1_bytes) * tasks * patches * tiling.staged / 50)
    ledger.charge(
        "l3", overflow(weights + patches, machine.l2_bytes) * tiles * (panel + patch / position_tiles) / 40
    )
    ledger.charge(
        "l3_weights" + "_prefetched" * (tiling.fetches_weights and not tiling.filters_inner),
        overflow(panel * tiling.filter_tiles + patches, machine.l2_bytes)
        * tasks
        * panel
        * tiling.chunk_tiles
        / 20,
    )

    for cause, capacity in (("l3_staging", machine.l2_bytes), ("far", machine.last_level_bytes / 4)):
        ledger.charge(cause, overflow(patches, capacity) * tasks * patches * tiling.staged / 15)

    box = tiling.target_box
    block = math.prod(box) * item
    streamed = tiling.streamed * (_WHOLE_LINES_SHARE if open_rows else 1)
    for cause, share in (("stream", streamed), ("write_in_place", 1 - streamed)):
        if share:
            ledger.traffic(cause, target, box, tasks * tiling.filled_share * share)
    if tiling.turned:
        ledger.staging(target, box, tiling.across == "width", tasks * live_width)
        if tiling.across == "width" and geometry.sweeps[3].phases > 1:
            ledger.charge("scatter", tasks * math.prod(box))
        ledger.charge("l2_staging", overflow(block, machine.l1_bytes) * tasks * block / 25)
        ledger.charge("l3", overflow(block + patches, machine.l2_bytes) * tasks * block / 10)
    elif tiling.across != "width" and not tiling.filters_inner and tiling.chunk_tiles > 1:
        ledger.charge("strided_stores", tasks * block / 50)
    elif tiling.across == "width" and tiling.filters_inner and tiling.chunk_tiles > 2:
        ledger.charge("many_streams", tasks * block / 20 * (1 + tiling.streamed))
    ledger.charge("pack", PACKING_SHARE * float(tiling.problem.weight.elements) * 1.5)
    too_large = patches * tiling.staged + block * tiling.turned > MAX_THREAD_BYTES and tiling.units > 1
    return None if too_large else Estimate(tasks, ledger.cycles, "direct")


def estimate_gradient(tiling: GradientTiling, machine: Machine) -> Estimate | None:
    geometry, split, item = tiling.geometry, tiling.split, tiling.item_bytes
    rows, columns = tiling.rows, tiling.columns
    if not _fits(tiling, machine) or tiling.units * tiling.twins > _MAX_BLOCK_SUM:
        return None
    ledger, tasks = Ledger(machine, item, tiling.prefetched), split.tasks
    blocks = tasks * split.task_blocks
    patch = _charge_patch(ledger, tiling, split.chunk_channels, blocks)
    box = (tiling.block[0], split.chunk_filters, *tiling.block[1:])
    cause = "read" if tiling.staged_grad else "read_in_place"
    ledger.traffic(cause, geometry.y, box, blocks * tiling.twins * tiling.filled_share, tiling.grad_per_step)
    if tiling.staged_grad:
        ledger.staging(geometry.y, box, tiling.across == "width", blocks * tiling.twins)
    tiles = blocks / tiling.chunks * tiling.filter_tiles * tiling.row_tiles
    steps = tiles * tiling.units * _live_share(tiling, [is_open(count) for count in tiling.blocks], 1)
    scattered = tiling.pairs > rows and (tiling.planar_patch or split.chunk_channels % rows != 0)
    ledger.sums(steps, rows, columns, _loads(tiling), tiling.word, scattered)
    ledger.charge("iterations", steps * 0.3)
    ledger.charge("loops", steps / tiling.unit_block[3] * (3 + scattered * rows / 2))
    ledger.charge("tiles", tiles * (10 + rows * columns * 2 + scattered * rows * 8))
    ledger.charge("tasks", blocks * 100)
    streams = (tiling.source_per_step + tiling.grad_per_step) * tiling.twins
    ledger.charge(
        "per_step_prefetches",
        streams * steps * (_PREFETCH_CYCLES + _PREFETCH_ROW_CYCLES / tiling.unit_block[3]),
    )
    past_end = min(1.0, tiling.prefetch_distance[3] / float(geometry.axes[3].out))
    ledger.charge("prefetches_past_end", streams * steps * past_end * _UNMAPPED_CYCLES)

    grad = math.prod(box) * item
    total = tiling.pairs * split.chunk_filters * tiling.width_lanes * item
    lines = tiling.units * (0 if tiling.planar_patch else min(LINE_BYTES, split.chunk_channels * item))
    hot = grad / tiling.chunk_tiles + max(lines, patch if tiling.across == "groups" else 0)
    ledger.charge(
        "l2_weights", overflow(hot, machine.l1_bytes) * tiles * (grad / tiling.chunk_tiles + lines) / 100
    )
    ledger.charge(
        "l2", overflow(patch + grad, machine.l1_bytes) * blocks * (tiling.chunk_tiles * patch + grad) / 50
    )
    ledger.charge(
        "l3",
        overflow(patch + grad + total, machine.l2_bytes)
        * blocks
        * (2 * total + patch * tiling.chunk_tiles)
        / 30,
    )
    for staged, volume in ((tiling.staged, geometry.x), (tiling.staged_grad, geometry.y)):
        stride = volume.strides[1 if volume.planar else 4] * item
        if not staged and divides(4 * LINE_BYTES, stride):  # so that it uses few of the cache's sets
            ledger.charge("conflicts", steps * min(4, stride / 256) / 4)
    round_cycles = total / item * (1 if tiling.across == "width" else 0.5)
    ledger.collecting(split, tiling.problem.weight.elements, round_cycles, geometry.filter_stride == 1)
    too_large = patch + grad + total > MAX_THREAD_BYTES and tiling.units * split.chunk_channels > 1
    return None if too_large else Estimate(tasks, ledger.cycles, "direct_gradient")
