"""Tells the tiles that surely meet the error bound from those that term_by_term.py must look at.

A tile's rounding is relative to its largest value, and a result's bound to the largest in its window. A few
cells, the probes, lie in all of a tile's windows between them. If each holds a value near enough to the
tile's largest, so does every window.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import Sweep, geometry_of
from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.stages.axes import At, Stage, Task, chosen, each, memory, own_memory, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.magnitudes import bits_type, largest_lane, magnitude, magnitude_of
from tvm_ops.kernels.stages.markers import Expr, all_of, also_put, index, lowered, only_if, put
from tvm_ops.kernels.winograd.domain import Runs
from tvm_ops.kernels.winograd.tiling import WinogradTiling
from tvm_ops.kernels.winograd.transforms import Transform
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.sizes import ceil_div, surely, usual

_PLANAR_LANES, _PLANAR_CHANNELS = 4, 8  # a probe of NCDHW takes a load for each channel
_FEW_CHANNELS = 8  # are too often all small in one cell, so a probe then reads two


def is_near_enough(window: Expr, tile: Expr, dtype: str) -> Expr:
    """Whether a window meets the bound, given its largest magnitude and its tile's."""
    allowed = magnitude(tirx.reinterpret(dtype, window) * Finding.RATIO.number.astype(dtype))
    # Below the normal numbers, rounding is no longer relative.
    allowed = tirx.Select(
        window < magnitude_of(float(np.finfo(dtype).tiny), dtype), magnitude_of(0, dtype), allowed
    )
    return tile <= tirx.min(allowed, magnitude(Finding.CEILING.number.astype(dtype)))


class _Probe(NamedTuple):
    """It serves a tile's positions `first` to `last`, whose windows hold the cells `low` to `high`."""

    first: int
    last: int
    low: int
    high: int


def _probes(transform: Transform, sweep: Sweep, least: int) -> list[_Probe]:
    """Each one's windows share at `least` that many cells, if a single window has them."""
    phases = [(phase, taps) for phase in range(sweep.phases) if (taps := sweep.taps_of(phase))]
    windows = sorted(sorted(sweep.source_cell(phase, tap) for tap in (0, taps[-1])) for phase, taps in phases)
    shared = [windows[0]]
    for low, high in windows[1:]:
        if low <= shared[-1][1]:
            shared[-1] = [low, min(high, shared[-1][1])]
        else:
            shared.append([low, high])
    found, positions = [], transform.outputs // sweep.phases
    for low, high in shared:
        most = max(0, (high - low) // transform.spread + 1 - least) // sweep.step + 1
        count = ceil_div(positions, ceil_div(positions, most))
        found += [_Probe(at, min(at + count, positions) - 1, low, high) for at in range(0, positions, count)]
    return found


def _probed_cells(
    transform: Transform, sweep: Sweep, probes: list[_Probe], tile: Expr, which: Expr
) -> list[Expr]:
    """Two cells of every window that a probe serves and the target has. The first avoids the padding."""
    columns = zip(*probes, strict=True)
    first, last, low, high = (chosen(which, [*map(index, column)]) for column in columns)
    start, spread = sweep.first_of_tile(tile, transform.outputs // sweep.phases), transform.spread
    final = (lowered(sweep.positions) - 1 - start) // spread
    first, last = ((start + tirx.min(each, final) * spread) * sweep.step for each in (first, last))
    return [tirx.min(tirx.max(last + low, (last + low) % spread), first + high), first + high]


class Guard:
    """In the tasks that gather. `doubts` is zero for a tile that passes, and else its largest magnitude."""

    verdict: Stage

    def __init__(self, tiling: WinogradTiling, operands: GatherOperands, task: Task, runs: Runs) -> None:
        self.tiling, self._task, self._runs, self._view = tiling, task, runs, operands.source.whole
        self._geometry, self._dtype = geometry_of(tiling.problem), tiling.problem.sum_dtype
        self._slots = {"run": tiling.runs, "tile": tiling.run}
        tiles = each("tile", [tiling.problem.batch, *(transform.tiles for transform in tiling.transforms)])
        self.doubts = memory("doubts", {"group": self._geometry.groups} | tiles, bits_type(self._dtype))

        axes = self._slots | {"channel": tiling.line(tiling.geometry.source_channels)[0]}
        self._seen = own_memory("seen", axes, bits_type(self._dtype))
        self.cleared = stage("unseen", axes, lambda at: put(self._seen(at), magnitude_of(0, self._dtype)))
        self.largest = stage("largest", axes, lambda at: largest_lane(self._seen(at)), whole_from="channel")

        self._channels = self._geometry.source_channels
        self._lanes = lanes_for(usual(self._channels), tiling.vector)
        if self._view.strided.planar:
            self._channels, self._lanes = min(self._channels, _PLANAR_CHANNELS), _PLANAR_LANES
        ends = 2 if surely(self._channels, _FEW_CHANNELS) else 1
        rows = zip(tiling.transforms, self._geometry.sweeps[1:], (1, 1, ends), strict=True)
        self._axes = [
            (transform, sweep, _probes(transform, sweep, least)) for transform, sweep, least in rows
        ]
        probes, lane = each("probe", [len(axis[-1]) for axis in self._axes]), {"lane": self._lanes}
        table = self._slots | {"probe": max(probes.values()), "end": ends, "axis": 3}
        self.cells = stage("probe_cells", table, self._cell, whole_from="probe")
        vectors = {"end": ends, "vector": ceil_div(self._channels, self._lanes)}
        self.probed = stage("probed", self._slots | probes | lane, self._probe, vectors, "lane", te.max)
        self.smallest = stage(
            "smallest", self._slots | lane, lambda at: largest_lane(self.probed(at)), probes, "lane", te.min
        )

    def seeing(self, at: At, cells: Sequence[Expr], is_due: Expr, value: Expr) -> Expr:
        """`value`, whose statement also counts these cells of a tile towards its largest, if `is_due`."""
        largest = functools.reduce(tirx.max, map(magnitude, cells))
        return also_put(self._seen(at), tirx.max(self._seen(at), largest), is_due, value)

    def judge(self, size_of: Callable[[At, Expr], Expr]) -> None:
        """Makes `verdict`, which must follow the stage that sees the cells. From a tile's largest magnitude,
        `size_of` gives the one that its rounding is relative to."""

        def verdict(at: At) -> Expr:
            tile, largest = self._runs.tile(at), size_of(at, self.largest(at, channel=0))
            passes = is_near_enough(self.smallest(at, lane=0), largest, self._dtype)
            doubt = self.doubts(each("tile", tile), group=self._task.group)
            extents = list(self.doubts.axes.values())[1:]
            exists = all_of(*(number < lowered(extent) for number, extent in zip(tile, extents, strict=True)))
            written = put(doubt, tirx.Select(passes, magnitude_of(0, self._dtype), largest), exists)
            written += Finding.SOME_TERMS.note(all_of(exists, tirx.Not(passes)))
            has_tile = self._runs.holds(at, at.run * self.tiling.run + at.tile)
            return only_if(has_tile, written)

        self.verdict = stage("verdict", self._slots, verdict)

    def _cell(self, at: At) -> Expr:
        places = zip(self._axes, self._runs.tile(at)[1:], strict=True)
        return chosen(
            at.axis, [chosen(at.end, _probed_cells(*axis, tile, at.probe)) for axis, tile in places]
        )

    def _probe(self, at: At) -> Expr:
        n = self._runs.tile(at)[0]
        cells = [self.cells(at, probe=probe, axis=axis) for axis, probe in enumerate(at.each("probe"))]
        channel = at.vector * self._lanes + at.lane
        place = (n, self._task.group * lowered(self._geometry.source_channels) + channel, *cells)
        valid = all_of(self._view.inside((n, 0, *cells)), channel < lowered(self._channels))
        return magnitude(self._view.read(place, self._dtype, valid))
