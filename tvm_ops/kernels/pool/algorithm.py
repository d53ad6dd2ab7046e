"""Pooling of every kind, forward and backward, one tile at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.tiled.fitting import (
    TILE_KNOBS,
    Work,
    estimate_tiles,
    fit_tile,
    item_bytes,
    streaming,
    tile_choices,
)
from tvm_ops.kernels.tiled.tiling import SPATIAL, D, Extents, H, Tiling, W
from tvm_ops.kernels.tiled.windows import Window, forward_windows, transposed
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Axis
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.pool import AdaptivePool, Pool, Pooling
from tvm_ops.problem.sizes import is_open

_CHECK_KNOBS = {"tile_kib": 32, "lanes": 16, "sliced": 0}
_STORE_CYCLES, _CHECK_CYCLES, _POWER_CYCLES = 2.0, 1.5, 25.0
_UNALIGNED_CYCLES, _SHUFFLE_CYCLES, _GATHER_CYCLES = 1.5, 1.5, 8.0
_LANE_CYCLES = 1.5  # to look up and load one lane's cell
_MATCH_CYCLES = 1.5  # to load a window's index and compare it
_PHASE_CYCLES = 1.0  # for each cell, where the lanes of a vector take turns at the same windows
_FOLDED_WIDTH, _FAR_BYTES = 32, 4096
_MAX_SHUFFLED_STRIDE = 4  # past it the compiler gathers lane by lane


class TiledPool(Algorithm[Pooling]):
    """Overlapping windows are cheapest one axis at a time, and others all at once.

    The knobs split_h and split_w start a new stage at that axis.
    """

    name = "tiled_pool"
    solves = Pooling
    timed = TILE_KNOBS

    def choices(self, problem: Pooling, machine: Machine, threads: int) -> Choices:
        problem = _folded(problem)
        _, depth, height, width = (float(window.taps) for window in forward_windows(problem))
        separable = not (problem.backward and problem.indices)
        split_h = separable and depth > 1 and height > 1
        split_w = separable and depth * height > 1 and width > 1
        splits = {"split_h": (0, 1) if split_h else (0,), "split_w": (0, 1) if split_w else (0,)}
        return _tile_choices(problem, machine) | splits

    def estimate(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Estimate | None:
        problem = _folded(problem)
        tiling = _tiling(problem, machine, knobs)
        found = estimate_tiles(problem, tiling, _stages(problem, tiling, knobs))
        checked = problem.y.elements if problem.backward and problem.indices else 0
        extra = {
            "checking indices": checked * _CHECK_CYCLES,
            "phases": float(problem.x.elements) * _PHASE_CYCLES * _matches_phases(problem),
            "pieces": found.cycles["memory"] / 2 * _reads_pieces(problem),
        }
        return Estimate(found.tasks, found.cycles | extra)

    def build(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.pool.compute import PoolStages
        from tvm_ops.kernels.pool.out_of_window import with_scatter_fallback
        from tvm_ops.kernels.tiled.fields import TileStages
        from tvm_ops.schedules.tiled import schedule_tile

        problem = _folded(problem)
        tiles = [TileStages(_tiling(problem, machine, knobs), streaming(problem, machine, knobs))]
        PoolStages(problem, tiles[0], _groups(problem, knobs)).write()
        if problem.backward and problem.indices:
            tiles.insert(
                0, TileStages(fit_tile(problem.y, machine, _CHECK_KNOBS, lambda tiling: [(tiling.tile, 1)]))
            )
            PoolStages(problem, tiles[0], _groups(problem, knobs)).check_indices()
        for tile in tiles:
            schedule_tile(tile)
        launches = [tile.launch for tile in tiles]
        return Launches(
            with_scatter_fallback(problem, launches) if problem.backward and problem.indices else launches
        )


def _folded(problem: Pooling) -> Pooling:
    """A window over whole planes of long rows, as one over more rows that are each one vector long.

    Only the last row's worth is then reduced lane by lane. Flat indices stay the same.
    """
    *_, rows, row = forward_windows(problem)
    reads_x = not problem.backward or problem.inputs[-1].name == "x"
    if not (reads_x and problem.layout == "NCDHW" and rows.is_global and row.is_global):
        return problem
    if is_open(cells := rows.size * row.size):
        return problem
    width = max(divisor for divisor in range(1, _FOLDED_WIDTH + 1) if cells % divisor == 0)
    if row.size <= 2 * _FOLDED_WIDTH or width < 4:
        return problem
    if isinstance(problem, AdaptivePool):
        return replace(problem, size=(problem.size[0], cells // width, width))
    assert isinstance(problem, Pool)
    return replace(
        problem, axes=(problem.axes[0], Axis(cells // width, 1, cells // width), Axis(width, 1, width))
    )


def _matches_phases(problem: Pooling) -> bool:
    """Whether a gradient compares indices in vectors along a strided W."""
    strided = problem.layout == "NCDHW" and forward_windows(problem)[W].step > 1
    return strided and problem.backward and problem.indices


def _reads_pieces(problem: Pooling) -> bool:
    """Whether a vector's taps lie so far apart that the hardware fetches little ahead."""
    far = float(problem.channels) * item_bytes(problem.x) >= _FAR_BYTES
    return far and problem.layout == "NDHWC" and not problem.backward


def _tile_choices(problem: Pooling, machine: Machine) -> Choices:
    windows = forward_windows(problem)
    if problem.layout == "NCDHW" and windows[W].is_irregular:  # each lane has code of its own
        return tile_choices(problem, machine, 128 if problem.backward else 32, 16)
    reads = math.prod(window.taps * window.out / window.size for window in windows)
    if problem.backward and problem.kind != "avg":
        # Neighbouring tiles both prepare the cells of y between them, which large tiles do least. If
        # each of those is then read many times, a few channels at a time keep them in the L1 cache.
        return (
            tile_choices(problem, machine, 128, 32, sliced=True)
            if reads > 8
            else tile_choices(problem, machine, 128)
        )
    gathers = problem.layout == "NCDHW" and not problem.backward and windows[W].step > _MAX_SHUFFLED_STRIDE
    # With many channels a small tile has few cells, and is mostly the border that it shares.
    kib = 128 if problem.layout == "NDHWC" and float(problem.channels) > 128 and reads > 8 else 32
    return tile_choices(problem, machine, kib, 16 if gathers else 128 if _reads_pieces(problem) else 64)


def _groups(problem: Pooling, knobs: Knobs) -> list[list[int]]:
    groups = [[D]]
    for axis, split in ((H, knobs["split_h"]), (W, knobs["split_w"])):
        if split:
            groups.append([])
        groups[-1].append(axis)
    if (
        problem.backward
        and problem.kind == "avg"
        and problem.layout == "NCDHW"
        and _windows(problem)[W].is_irregular
    ):
        # That axis goes first, while the rows are still few.
        return [[W], *filter(None, ([axis for axis in axes if axis != W] for axes in groups))]
    return groups


def _windows(problem: Pooling) -> tuple[Window, ...]:
    return transposed(forward_windows(problem)) if problem.backward else forward_windows(problem)


def _sweep(
    tiling: Tiling,
    extents: Extents,
    windows: Sequence[Window],
    groups: list[list[int]],
    read_cycles: float = 0,
) -> list[Work]:
    """`read_cycles` is the extra work on each cell that the first group reads."""
    stages = []
    for axes in reversed(groups):
        tap_cycles = 1.0
        if tiling.lane_axis in axes and windows[W].is_irregular:
            tap_cycles = _LANE_CYCLES * tiling.register
        elif tiling.lane_axis in axes and (step := windows[W].step) == 1:
            tap_cycles = _UNALIGNED_CYCLES
        elif tiling.lane_axis in axes:
            tap_cycles = _SHUFFLE_CYCLES * max(step, 1) if step <= _MAX_SHUFFLED_STRIDE else _GATHER_CYCLES
        tap_cycles += read_cycles * (axes is groups[0])
        stages.append(
            (extents, tap_cycles * math.prod(float(windows[axis].taps) for axis in axes) + _STORE_CYCLES)
        )
        extents = tiling.under(extents, windows, axes)
    return stages


def _stages(problem: Pooling, tiling: Tiling, knobs: Knobs) -> list[Work]:
    windows, groups = _windows(problem), _groups(problem, knobs)
    powers = _POWER_CYCLES * (isinstance(problem, Pool) and problem.power not in (None, 1, 2, 3, 4))
    if not problem.backward or problem.kind == "avg":
        return _sweep(tiling, tiling.tile, windows, groups, powers)
    if problem.kind == "max":
        stages = _sweep(tiling, tiling.tile, windows, [list(SPATIAL)], _MATCH_CYCLES)
    else:
        stages = _sweep(tiling, tiling.tile, windows, groups)
    covering = tiling.under(tiling.tile, windows, SPATIAL)
    stages.append((covering, _STORE_CYCLES))
    return (
        stages
        if problem.indices
        else stages + _sweep(tiling, covering, forward_windows(problem), groups, powers)
    )


def _tiling(problem: Pooling, machine: Machine, knobs: Knobs) -> Tiling:
    windows = _windows(problem)

    def stages(tiling: Tiling) -> list[Work]:
        """With the source, which costs nothing more but keeps the tiles of large windows small."""
        shrinkage = math.prod(window.size / window.out for window in windows) / 8
        source = (*tiling.tile[:D], int(tiling.tile[D] * shrinkage), *tiling.tile[H:])
        return [*_stages(problem, tiling, knobs), (source, 0)]

    periods = [window.period for window in windows]
    depth = forward_windows(problem)[D]
    shares_planes = float(depth.taps * depth.out) > float(depth.size)
    return fit_tile(problem.outputs[0], machine, knobs, stages, periods, shares_planes)
