"""The cost of a Winograd plan, and whether it is exact enough."""

import functools
import math

import numpy as np

from tvm_ops.kernels.algorithm import PACKING_SHARE, Estimate
from tvm_ops.kernels.conv.costs import MAX_THREAD_BYTES, Ledger, fits_registers, overflow
from tvm_ops.kernels.conv.instructions import holds_words
from tvm_ops.kernels.conv.split import ROUND_BLOCKS
from tvm_ops.kernels.winograd.tiling import TileBlocks, WinogradGradientTiling, WinogradTiling
from tvm_ops.kernels.winograd.transforms import Transform, is_identity
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, round_up

_MAX_PACKED_BYTES = 256 << 20
# The largest error over the largest result measures 1.8e-8 times the axes' amplifications times the root
# of the sum's length, to which the transforms add about 32 terms. Plans stay under half of the promise.
_ERROR_UNIT, _TRANSFORM_TERMS = 1.8e-8, 32
_GATHER_ERROR, _GRADIENT_ERROR = 0.9e-5, 2e-5


def _exact_on_integers(tiling: TileBlocks) -> bool:
    """Whether transformed bytes fit 16 bits and the result 32. Sums in between may wrap: that cancels."""
    scale = math.prod(transform.denominator for transform in tiling.transforms)
    if not scale:
        return False
    source = math.prod(abs(transform.b).sum(1).max() for transform in tiling.transforms)
    weight = math.prod(abs(transform.g).sum(1).max() for transform in tiling.transforms)
    terms = tiling.geometry.source_channels * math.prod(sweep.taps for sweep in tiling.geometry.sweeps)
    doubling = scale & -scale  # an odd factor is undone whatever has wrapped
    return bool(doubling * terms * 255 * 128 < 2**31 and max(255 * source, 128 * weight * scale) < 2**15)


@functools.lru_cache(maxsize=4096)
def _pass_cycles(transforms: tuple[Transform, ...], which: str) -> float:
    """Of one tile's passes, for one vector of channels."""
    matrices = [{"b": t.b, "a": t.a, "at": t.a.T, "g": t.g, "gt": t.g.T}[which] for t in transforms]
    extents, cycles = [matrix.shape[1] for matrix in matrices], 0.0
    for axis in (0, 1, 2) if which in ("a", "gt") else (2, 1, 0):
        matrix = matrices[axis]
        if not is_identity(matrix):
            lines, (rows, columns) = math.prod(extents) / extents[axis], matrix.shape
            cycles += lines * (0.3 * np.count_nonzero(matrix) + 0.25 * (rows + columns) + 1)
            extents[axis] = rows
    return max(cycles, math.prod(extents))


def _charge_transform(
    ledger: Ledger, tiling: TileBlocks, which: str, channels: int, blocks: float, cause: str, step: int = 1
) -> None:
    """Moving blocks between a volume and Winograd's domain, `step` slots at a time."""
    filled = tiling.filled_share(step)
    transforms, item, source = tiling.transforms, tiling.item_bytes, which == "b"
    volume = tiling.geometry.source if source else tiling.geometry.target
    words = ceil_div(channels, tiling.word.size) if source else channels
    line, lanes = tiling.line(words)
    vectors = blocks * filled * tiling.block_tiles * ceil_div(words, lanes)
    ledger.charge(
        "transform_out" if which == "a" else "transform",
        vectors * (_pass_cycles(tuple(transforms), which) + 15),
    )
    d, h, w = (transform.b.shape[1] if source else transform.outputs for transform in transforms)
    points = math.prod(tiling.points) * (math.prod(tiling.folds) if source else 1)
    ledger.charge(
        "large_tiles", overflow(2 * points * line * item, ledger.machine.l1_bytes) * vectors * points
    )
    # A block's tiles follow each other along W, but planes are prefetched one run at a time.
    following = tiling.run if volume.planar and tiling.prefetched else float(transforms[2].tiles)
    tiles = min(tiling.block_tiles, max(tiling.run, following))
    tiles *= filled if tiling.ends_with_row else 1
    blocks *= filled
    row = (1, channels, d, h, (tiles - 1) * (transforms[2].advance if source else w) + w)
    ledger.traffic(cause, volume, row, blocks * tiling.block_tiles / tiles)
    if volume.planar:
        box = (1, channels, *tiling.run_extents(source))
        # A phase of a channels-last source is picked out from among all its channels.
        whole = tiling.geometry.interleaved
        among = float(whole.x.block) if source and whole else 1
        ledger.staging(volume, box, False, blocks * tiling.runs * among)
        spilled = overflow(math.prod(box[2:]) * line * item, ledger.machine.l1_bytes)
        ledger.charge("l2_staging", spilled * blocks * tiling.runs * math.prod(box) * item / 32)
    else:
        # Words are put together from their parts, and phases lane by lane.
        assembling = source * (
            3 * (tiling.word.size > 1 and not holds_words(tiling.problem, tiling.word))
            + 2 * lanes * tiling.phased
        )
        ledger.charge("edges", vectors * d * h * w * (0.5 + (channels % lanes > 0) + assembling))
    if line * item < LINE_BYTES:
        ledger.charge("half_lines", vectors * points * 0.5)


def gather_error(tiling: WinogradTiling) -> tuple[float, Extent]:
    """In float32, over the result's size, for uncorrelated data: the first times the root of the second."""
    amplification = math.prod(transform.gather_error for transform in tiling.transforms)
    return _ERROR_UNIT * amplification, tiling.words * math.prod(tiling.folds) + _TRANSFORM_TERMS


def estimate_gather(tiling: WinogradTiling, machine: Machine) -> Estimate | None:
    geometry, rows, columns, item = tiling.geometry, tiling.rows, tiling.columns, tiling.item_bytes
    points, terms = math.prod(tiling.points), tiling.words * math.prod(tiling.folds)
    source = points * terms * tiling.block_tiles * item
    products = points * tiling.row_tiles * rows * tiling.pass_filters * item
    packed = points * terms * tiling.filter_tiles * tiling.tile_filters * item
    unit, length = gather_error(tiling)
    exact_enough = (
        unit * math.sqrt(length) <= _GATHER_ERROR if tiling.word.size == 1 else _exact_on_integers(tiling)
    )
    if not exact_enough or not fits_registers(machine, rows, columns, tiling.word):
        return None
    needed = max(source, products) if tiling.is_derived else source + products
    if needed > MAX_THREAD_BYTES or packed * geometry.groups > _MAX_PACKED_BYTES:
        return None
    target = geometry.target
    in_lines = not any(cells * item % LINE_BYTES for cells in (tiling.pass_filters, target.block))
    if tiling.streamed and (target.planar or not in_lines):
        return None

    ledger, count = Ledger(machine, item, tiling.fetches_blocks), math.prod(tiling.grid.values())
    tasks, filled = float(count), tiling.filled_share(tiling.row_step)
    passes, source, products = tasks * tiling.passes, source * filled, products * filled
    _charge_transform(ledger, tiling, "b", geometry.source_channels, tasks, "read", rows)
    _charge_transform(
        ledger, tiling, "a", tiling.pass_filters, passes, "stream" if tiling.streamed else "write"
    )
    panels = tasks / tiling.chunks * tiling.filter_tiles * points
    tiles, scattered = panels * tiling.row_tiles, tiling.block_tiles % rows != 0
    steps = tiles * filled * terms
    ledger.sums(steps, rows, columns, rows + columns, tiling.word, scattered)
    ledger.charge("iterations", steps * 0.3)
    ledger.charge("loops", steps / tiling.words * 3)
    ledger.charge("tiles", tiles * (6 + rows * columns + scattered * rows))
    ledger.charge("tasks", passes * 100)

    weights, share = panels * terms * tiling.tile_filters * item, packed / tiling.chunks
    held = max(source, products) if tiling.overlaid else source + products
    ledger.charge("l3_weights", overflow(share + held, machine.l2_bytes) * weights / 40)
    ledger.charge("far_weights", overflow(share + held, machine.last_level_bytes) * weights / 20)
    ledger.charge(
        "cold_weights",
        overflow(packed * geometry.groups, machine.last_level_bytes) * packed * geometry.groups / 20,
    )
    hot = terms * (tiling.tile_filters + tiling.block_tiles) * item
    ledger.charge(
        "l2_weights",
        overflow(hot, machine.l1_bytes) * steps * (tiling.tile_filters + rows) * item / 100,
    )
    ledger.intermediates(
        held,
        tasks * held if tiling.overlaid else tasks * source + passes * products,
        passes * (source + products),
    )
    vectors = geometry.groups * tiling.words * tiling.filter_tiles * columns
    packing = vectors * (
        _pass_cycles(tuple(tiling.transforms), "g") + math.prod(geometry.kernel) * tiling.lanes
    )
    ledger.charge("pack", PACKING_SHARE * (packing + geometry.groups * packed / 8))
    return Estimate(count, ledger.cycles, "winograd")


def estimate_gradient(tiling: WinogradGradientTiling, machine: Machine) -> Estimate | None:
    split, rows, columns, item = tiling.split, tiling.rows, tiling.columns, tiling.item_bytes
    products = math.prod(tiling.points) * math.prod(tiling.folds)
    source: float = products * round_up(split.chunk_channels, 4) * tiling.block_tiles * item
    grad: float = math.prod(tiling.points) * split.chunk_filters * tiling.block_tiles * item
    total = products * tiling.row_tiles * rows * split.chunk_filters * item
    amplification = math.prod(transform.gradient_error for transform in tiling.transforms)
    round_blocks = ROUND_BLOCKS if is_open(split.blocks) else split.round_blocks
    error = _ERROR_UNIT * amplification * math.sqrt(tiling.block_tiles + round_blocks + _TRANSFORM_TERMS)
    if error > _GRADIENT_ERROR or not fits_registers(machine, rows, columns, tiling.word):
        return None
    if source + grad + total > MAX_THREAD_BYTES:
        return None

    ledger, tasks = Ledger(machine, item, tiling.fetches_blocks), split.tasks
    blocks = tasks * split.task_blocks
    _charge_transform(ledger, tiling, "b", split.chunk_channels, blocks, "read")
    _charge_transform(ledger, tiling, "at", split.chunk_filters, blocks, "read")
    tiles = blocks * products * tiling.chunk_tiles * tiling.row_tiles
    scattered = split.chunk_channels % rows != 0 or tiling.line(split.chunk_channels)[0] % rows != 0
    filled = tiling.filled_share(1)
    source, grad, steps = source * filled, grad * filled, tiles * tiling.block_tiles * filled
    ledger.sums(steps, rows, columns, rows + columns, tiling.word, scattered)
    ledger.charge("iterations", steps * 0.3)
    ledger.charge("tiles", tiles * (6 + rows * columns * 1.5 + scattered * rows))
    ledger.charge("tasks", blocks * 100)
    ledger.charge(
        "l2_weights",
        overflow(2 * (source + grad) / products, machine.l1_bytes)
        * blocks
        * tiling.chunk_tiles
        * source
        / 50,
    )
    ledger.charge("l3_weights", overflow(source + grad + total, machine.l2_bytes) * blocks * total / 30)
    ledger.charge(
        "far_weights", overflow(source + grad + total, machine.last_level_bytes / 2) * blocks * total / 20
    )
    ledger.intermediates(source + grad + total / 4, blocks * (source + grad), blocks * (source + grad))
    vectors = split.chunk_channels * split.chunk_filters / tiling.lanes
    ledger.collecting(
        split,
        tiling.problem.weight.elements,
        vectors * (_pass_cycles(tuple(tiling.transforms), "gt") + 2 * products),
    )
    return Estimate(tasks, ledger.cycles, "winograd_gradient")
