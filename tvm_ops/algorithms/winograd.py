"""Winograd's algorithm: fewer multiplications, for some additions and some rounding error."""

import functools
import math

import numpy as np

from tvm_ops.algorithms import costs
from tvm_ops.algorithms.base import PACKING_SHARE, Algorithm, Choices, Estimate, Program
from tvm_ops.problem.base import ceil_div, round_up
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.schedules.machine import LINE_BYTES, Machine
from tvm_ops.tiling.geometry import geometry_of
from tvm_ops.tiling.transforms import Transform, is_identity, transform_of
from tvm_ops.tiling.winograd import TILE_KNOBS, Tiles, WinogradGradientTiling, WinogradTiling

_TILES = (4, 2, 3, 1, 6, 5)
_MAX_PACKED_BYTES = 256 << 20
# Limits on the product of the axes' amplifications and the square root of the sum's length. At these,
# the error measured on normal data is about half of what the API promises.
_GATHER_ERROR_LIMIT = 900
_GRADIENT_ERROR_LIMIT = 2000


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


def _exact_on_integers(tiling: Tiles) -> bool:
    """Whether transformed bytes fit 16 bits and the result 32. Sums in between may wrap: that cancels."""
    scale = math.prod(transform.denominator for transform in tiling.transforms)
    if not scale:
        return False
    source = math.prod(abs(transform.b).sum(1).max() for transform in tiling.transforms)
    weight = math.prod(abs(transform.g).sum(1).max() for transform in tiling.transforms)
    terms = tiling.geometry.source_channels * math.prod(sweep.taps for sweep in tiling.geometry.sweeps)
    return bool(scale * terms * 255 * 128 < 2**31 and max(255 * source, 128 * weight * scale) < 2**15)


class Winograd(Algorithm[Conv]):
    name = "winograd"
    solves = Conv
    family = "winograd"

    def declines(self, problem: Conv, machine: Machine) -> str | None:

        if any(axis.stride > 1 and axis.dilation > 1 for axis in geometry_of(problem).axes):
            return "an axis has both a stride and a dilation"
        if not all(transform_of(sweep, 1) for sweep in geometry_of(problem).sweeps[1:]):
            return "the kernel or the stride is too long for a tile"
        if all(axis.kernel <= axis.stride for axis in problem.axes):
            return "windows do not overlap, so there is nothing to share"
        return None

    def choices(self, problem: Conv, machine: Machine, threads: int) -> Choices:
        geometry, found = geometry_of(problem), {}
        for name, sweep in zip(TILE_KNOBS, geometry.sweeps[1:], strict=True):
            tiles = [
                tile
                for tile in _TILES
                if tile == 1 or (sweep.taps > sweep.step and tile < sweep.positions + 2)
            ]
            # The search starts from F(2, r), which is always exact enough.
            found[name] = costs.first([tile for tile in tiles if transform_of(sweep, tile)], 2)
        uneven = not geometry.transposed and any(
            axis.kernel % axis.stride for axis in geometry.axes if axis.kernel > axis.stride
        )
        found["even"] = (0, 1) if uneven else (0,)
        found["run"] = (
            (4, 1, 2, 3, 5, 6, 7, 8, 12, 16, 24, 32, 48) if geometry.x.planar or geometry.y.planar else (1,)
        )
        found["prefetched"] = (1, 0)
        shapes = costs.tile_shapes(machine)
        if problem.contraction == "weights":
            return found | {
                "block_tiles": (32, 8, 12, 16, 24, 48, 64, 96, 128),
                "columns": shapes["columns"],
                "rows": shapes["rows"],
                "channels": costs.first(costs.channel_chunks(geometry.channels, 256), 32),
                "chunk": (2, 1, 3, 4, 5, 6, 8, 12, 16),
                "parts": costs.part_counts(threads),
            }
        large = problem.outputs[0].nbytes > costs.LAST_LEVEL_BYTES
        return found | {
            "row_tiles": (2, 1, 3, 4, 5, 6, 7, 8, 12, 16),
            "rows": shapes["rows"],
            "columns": shapes["columns"],
            "pass_tiles": (1, 2, 3, 4, 6, 8),
            "chunks": (1, 2, 3, 4, 6, 8, 16, 32, 64),
            "streamed": (0, 1) if large else (0,),
        }

    def estimate(self, problem: Conv, machine: Machine, knobs: Knobs) -> Estimate | None:
        if problem.contraction == "weights":
            return self._estimate_gradient(WinogradGradientTiling(problem, machine, knobs), machine)
        return self._estimate_gather(WinogradTiling(problem, machine, knobs), machine)

    def _charge_transform(
        self,
        cycles: costs.Cycles,
        tiling: Tiles,
        machine: Machine,
        which: str,
        channels: int,
        blocks: float,
        cause: str,
    ) -> None:
        """Moving blocks between a volume and Winograd's domain."""
        transforms, geometry = tiling.transforms, tiling.geometry
        volume = geometry.source if which == "b" else geometry.target
        line, lanes = tiling.line(channels)
        vectors = blocks * tiling.block_tiles * ceil_div(channels, lanes)
        cycles.charge("transform", vectors * (_pass_cycles(tuple(transforms), which) + 15))
        d, h, w = (transform.b.shape[1] if which == "b" else transform.outputs for transform in transforms)
        step = transforms[2].advance if which == "b" else w
        if volume.planar:
            box = (1, channels, d, h, (tiling.run - tiling.run_spread) * step + w * tiling.run_spread)
            costs.charge_staging(cycles, machine, volume, tiling.item_bytes, box, False, blocks * tiling.runs)
            costs.charge_traffic(cycles, volume, tiling.item_bytes, box, blocks * tiling.runs, cause)
            if d * h * box[4] * line * tiling.item_bytes > machine.l1_bytes:
                cycles.charge("l2", blocks * tiling.runs * math.prod(box) * tiling.item_bytes / 32)
        else:
            tiles = min(tiling.block_tiles, transforms[2].tiles)
            times = blocks * tiling.block_tiles / tiles
            costs.charge_traffic(
                cycles, volume, tiling.item_bytes, (1, channels, d, h, (tiles - 1) * step + w), times, cause
            )
            cycles.charge("edges", vectors * d * h * w * 0.5)
        if line * tiling.item_bytes < LINE_BYTES:
            cycles.charge("half_lines", vectors * math.prod(tiling.points) * 0.5)

    def _estimate_gather(self, tiling: WinogradTiling, machine: Machine) -> Estimate | None:
        geometry, rows, columns, item = tiling.geometry, tiling.rows, tiling.columns, tiling.item_bytes
        channels, points = tiling.words, math.prod(tiling.points)
        terms = channels * math.prod(tiling.folds)
        source = points * terms * tiling.block_tiles * item
        products = points * tiling.row_tiles * rows * tiling.pass_filters * item
        packed = points * terms * tiling.filter_tiles * tiling.tile_filters * item
        error = math.prod(transform.gather_error for transform in tiling.transforms) * math.sqrt(terms + 32)
        inexact = error > _GATHER_ERROR_LIMIT if tiling.word.size == 1 else not _exact_on_integers(tiling)
        if not costs.fits_registers(machine, rows, columns) or inexact:
            return None
        if source + products > costs.MAX_THREAD_BYTES or packed * geometry.groups > _MAX_PACKED_BYTES:
            return None
        target = geometry.target
        line = (
            (tiling.run * tiling.transforms[2].outputs, target.shape[4])
            if target.planar
            else (tiling.pass_filters, target.block)
        )
        if tiling.streamed and any(cells * item % LINE_BYTES for cells in line):
            return None

        cycles, tasks = costs.Cycles(), math.prod(tiling.tasks)
        passes = tasks * tiling.passes
        self._charge_transform(cycles, tiling, machine, "b", channels, tasks, "read")
        self._charge_transform(
            cycles,
            tiling,
            machine,
            "a",
            tiling.pass_filters,
            passes,
            "stream" if tiling.streamed else "write",
        )
        panels = geometry.groups * tiling.blocks * tiling.filter_tiles * points
        tiles = panels * tiling.row_tiles
        scattered = tiling.block_tiles % rows != 0
        cycles.charge("fma", tiles * terms * costs.step_cycles(rows, columns, rows + columns, scattered))
        cycles.charge("operands", tiles * terms * (rows + columns) * 0.05)
        cycles.charge("tiles", tiles * (6 + rows * columns + scattered * rows))
        cycles.charge("tasks", passes * 100)

        streamed = panels * terms * tiling.tile_filters * item
        share = packed / tiling.tasks[1]
        if share + source + products > machine.l2_bytes:
            cycles.charge(
                "weights_far" if share > costs.LAST_LEVEL_BYTES / 2 else "weights_l3", streamed / 40
            )
        if packed * geometry.groups > costs.LAST_LEVEL_BYTES:
            cycles.charge("weights_far", packed * geometry.groups / 10)
        if terms * (tiling.tile_filters + tiling.block_tiles) * item > machine.l1_bytes:
            cycles.charge("l2", tiles * terms * (tiling.tile_filters + rows) * item / 100)
        spilled = min(1.0, max(0.0, 1.5 * (source + products) / machine.l2_bytes - 0.5))
        cycles.charge("l2", (tasks * source + passes * (source + 2 * products)) / 100)
        cycles.charge("l3", spilled * (tasks * source + passes * (source + 2 * products)) / 50)
        if source + products > costs.LAST_LEVEL_BYTES / 4:
            cycles.charge("spilled_far", passes * (source + 2 * products) / 50)
        vectors = geometry.groups * channels * tiling.filter_tiles * columns
        packing = vectors * (
            _pass_cycles(tuple(tiling.transforms), "g") + math.prod(geometry.kernel) * tiling.lanes
        )
        cycles.charge("pack", PACKING_SHARE * (packing + geometry.groups * packed / 8))
        return Estimate(tasks, dict(cycles))

    def _estimate_gradient(self, tiling: WinogradGradientTiling, machine: Machine) -> Estimate | None:
        split, rows, columns, item = tiling.split, tiling.rows, tiling.columns, tiling.item_bytes
        products = math.prod(tiling.points) * math.prod(tiling.folds)
        source = products * round_up(split.chunk_channels, 4) * tiling.block_tiles * item
        grad = math.prod(tiling.points) * split.chunk_filters * tiling.block_tiles * item
        total = products * tiling.row_tiles * rows * split.chunk_filters * item
        error = math.prod(transform.gradient_error for transform in tiling.transforms)
        error *= math.sqrt(tiling.block_tiles + split.round_blocks + 32)
        if not costs.fits_registers(machine, rows, columns) or error > _GRADIENT_ERROR_LIMIT:
            return None
        if source + grad + total > costs.MAX_THREAD_BYTES:
            return None

        cycles, tasks = costs.Cycles(), math.prod(split.tasks)
        blocks = tasks * split.rounds * split.round_blocks
        self._charge_transform(cycles, tiling, machine, "b", split.chunk_channels, blocks, "read")
        self._charge_transform(cycles, tiling, machine, "at", split.chunk_filters, blocks, "read")
        tiles = blocks * products * tiling.chunk_tiles * tiling.row_tiles
        scattered = split.chunk_channels % rows != 0
        cycles.charge(
            "fma", tiles * tiling.block_tiles * costs.step_cycles(rows, columns, rows + columns, scattered)
        )
        cycles.charge("operands", tiles * tiling.block_tiles * (rows + columns) * 0.05)
        cycles.charge("tiles", tiles * (6 + rows * columns * 1.5 + scattered * rows))
        cycles.charge("tasks", blocks * 100)
        if (source + grad) / products > machine.l1_bytes / 2:
            cycles.charge("l2", blocks * tiling.chunk_tiles * source / 50)
        spilled = min(1.0, max(0.0, 1.5 * (source + grad + total) / machine.l2_bytes - 0.5))
        cycles.charge("l2", blocks * 2 * (source + grad + total) / 100)
        cycles.charge("l3", spilled * blocks * 2 * (source + grad) / 50)
        cycles.charge("weights_l3", spilled * blocks * total / 30)
        if source + grad + total > costs.LAST_LEVEL_BYTES / 4:
            cycles.charge("spilled_far", blocks * (source + grad + total) / 50)
        vectors = tasks * split.rounds * split.chunk_channels * split.chunk_filters / tiling.lanes
        cycles.charge("collect", vectors * (_pass_cycles(tuple(tiling.transforms), "gt") + 2 * products))
        cycles.charge("collect", tiling.problem.weight.elements * (1.5 + (split.parts > 1) * split.parts / 2))
        return Estimate(tasks, dict(cycles))

    def build(self, problem: Conv, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.compute.winograd import WinogradCompute, WinogradGradientCompute
        from tvm_ops.schedules.winograd import schedule_gradient, schedule_pack, schedule_run

        if problem.contraction == "weights":
            return Program(
                schedule_gradient(WinogradGradientCompute(WinogradGradientTiling(problem, machine, knobs)))
            )
        compute = WinogradCompute(WinogradTiling(problem, machine, knobs))
        return Program(schedule_run(compute), schedule_pack(compute))
