"""Stages over one tile of a Tiling, written in the coordinates of the whole volume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Axes, Stage, Task, chosen, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import ONLY_IF, Expr, all_of, index, lowered, only_if
from tvm_ops.kernels.stages.prefetch import fetching
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.tiling import C, D, Extents, H, Tiling, W
from tvm_ops.kernels.tiled.windows import Adaptive, Window

Point = tuple[Expr, ...]  # along C, D, H and W
Field = Callable[[Point], Expr]
Term = Callable[[Point, Point], Expr]  # of a position and of the source cell under one of its taps
_AXES = ("channel", "cell_d", "cell_h", "cell_w")
_ROWS_AHEAD = 8


def moved(point: Point, axis: int, to: Expr) -> Point:
    return (*point[:axis], to, *point[axis + 1 :])


@dataclass(frozen=True)
class Box:
    """The part of a volume that a task needs. It may stick out of the volume."""

    volume: Extents
    extents: Extents
    origin: Point
    width: int  # of its vectors


@dataclass(frozen=True)
class Reduction:
    """The `reducer` of `term` over the taps of `windows`, along `axes`."""

    reducer: Any
    identity: Expr
    windows: Sequence[Window]
    axes: Sequence[int]
    term: Term


@dataclass(frozen=True)
class Nest:
    """For the schedule: a stage, and the reductions that it holds in registers."""

    stage: Stage
    width: int
    reductions: list[Stage]


class TileStages:
    """Writes a task's stages, and lists them in `nests` with the result last.

    Along the lane axis a stage fills all of its box. Along the others it skips what lies outside the volume.
    """

    launch: Launch

    def __init__(self, tiling: Tiling, streamed: Expr = False) -> None:
        self.tiling, self.streamed, self.lane_axis = tiling, streamed, _AXES[tiling.lane_axis]
        self.task = Task(
            item=tiling.batch, **{_AXES[axis]: tiling.counts[axis] for axis in tiling.task_order}
        )
        self.nests: list[Nest] = []
        self._pending: list[Stage] = []
        self._order = (C, D, H, W) if tiling.lane_axis == W else (D, H, W, C)

    def result_box(self, period: int = 1) -> Box:
        tiling = self.tiling
        origin = tuple(
            self.task[axis] * lowered(extent) for axis, extent in zip(_AXES, tiling.tile, strict=True)
        )
        return Box(tiling.whole, tiling.tile, origin, tiling.width(tiling.tile[tiling.lane_axis], period))

    def source_box(self, box: Box, windows: Sequence[Window], axes: Sequence[int]) -> Box:
        """What `box` gathers from along `axes`."""
        origin = tuple(
            windows[axis].cell(at, 0) if axis in axes else at for axis, at in enumerate(box.origin)
        )
        extents = self.tiling.under(box.extents, windows, axes)
        volume = tuple(windows[axis].size if axis in axes else size for axis, size in enumerate(box.volume))
        lanes = self.tiling.lane_axis
        return Box(volume, extents, origin, self.tiling.width(extents[lanes]) if lanes in axes else box.width)

    def lane_inside(self, point: Point, volume: Extents) -> Expr:
        at = index(point[self.tiling.lane_axis])
        return all_of(at >= 0, at < lowered(volume[self.tiling.lane_axis]))

    def reader(self, view: View, dtype: str, fill: float = 0) -> Field:
        volume = view.strided.shape[1:]
        return lambda point: view.read((self.task.item, *point), dtype, self.lane_inside(point, volume), fill)

    def fetching_reader(self, view: View, dtype: str, fill: float = 0) -> Field:
        """Along W it also fetches a later row, since AMD's cores fetch nothing ahead of masked loads."""
        read = self.reader(view, dtype, fill)
        if self.tiling.lane_axis != W:
            return read
        return lambda point: fetching(
            view, (self.task.item, *moved(point, H, point[H] + _ROWS_AHEAD)), True, read(point)
        )

    def write(self, view: View, point: Point, value: Expr) -> Expr:
        valid = self.lane_inside(point, view.strided.shape[1:])
        return view.write((self.task.item, *point), value, valid, self.streamed)

    def reduce(self, name: str, box: Box, reduction: Reduction) -> Field:
        """A reduction for the next stage over `box`, which may read it only at its own point."""
        windows, lane_axis = reduction.windows, self.tiling.lane_axis
        tables = {
            axis: self._window_table(f"{name}{len(self.nests)}", box, axis, windows[axis])
            for axis in reduction.axes
            if windows[axis].is_irregular
        }

        def body(at: At) -> Expr:
            source = point = self._point(at, box)
            needed, lane_hits = [self._inside(point, box)], []
            for axis in reduction.axes:
                window, tap = windows[axis], at[f"tap_{_AXES[axis]}"]
                if axis in tables:
                    cell, hits = tables[axis](at, entry=0) + tap, [tap < tables[axis](at, entry=1)]
                else:
                    cell, hits = index(window.cell(point[axis], tap)), window.hits(point[axis], tap)
                source = moved(source, axis, cell)
                if axis == lane_axis:
                    lane_hits = hits
                else:
                    needed += [*hits, source[axis] >= 0, source[axis] < lowered(window.size)]
            term = reduction.term(point, source)
            return only_if(
                all_of(*needed), blend(all_of(*lane_hits), term, reduction.identity) if lane_hits else term
            )

        taps = {f"tap_{_AXES[axis]}": windows[axis].taps for axis in reduction.axes}
        reduced = stage(f"{name}{len(self.nests)}", self._axes(box), body, taps, reducer=reduction.reducer)
        self._pending.append(reduced)
        return lambda point: reduced(self._local(point, box))

    def _window_table(self, name: str, box: Box, axis: int, window: Window) -> Stage:
        """Each position's first cell and its count of taps, which every row would otherwise divide for."""
        assert isinstance(window, Adaptive)

        def entry(at: At) -> Expr:
            position = box.origin[axis] + at[_AXES[axis]]
            return chosen(at.entry, [window.cell(position, 0), window.length(position)])

        return stage(f"{name}_windows_{_AXES[axis]}", {"entry": 2, _AXES[axis]: box.extents[axis]}, entry)

    def stage(self, name: str, box: Box, body: Field) -> Field:
        """`body` computed once for the task, in a buffer."""
        kept = self._nest(name, box, body)
        return lambda point: kept({axis: _anywhere(at) for axis, at in self._local(point, box).items()})

    def finish(self, box: Box, body: Field) -> None:
        """`body` puts the result."""
        self.launch = Launch(self.task, self._nest("result", box, body))

    def _nest(self, name: str, box: Box, body: Field) -> Stage:
        def inside_volume(at: At) -> Expr:
            point = self._point(at, box)
            return only_if(self._inside(point, box), body(point))

        made = stage(f"{name}{len(self.nests)}", self._axes(box), inside_volume)
        self.nests.append(Nest(made, box.width, self._pending))
        self._pending = []
        return made

    def _axes(self, box: Box) -> Axes:
        return {_AXES[axis]: box.extents[axis] for axis in self._order}

    def _point(self, at: At, box: Box) -> Point:
        return tuple(start + at[axis] for axis, start in zip(_AXES, box.origin, strict=True))

    def _local(self, point: Point, box: Box) -> dict[str, Expr]:
        return {axis: at - start for axis, at, start in zip(_AXES, point, box.origin, strict=True)}

    def _inside(self, point: Point, box: Box) -> Expr:
        bounds = ((point[axis], lowered(box.volume[axis])) for axis in self._order[:-1])
        return all_of(*(test for at, size in bounds for test in (at >= 0, at < size)))


def _anywhere(local: Expr) -> Expr:
    """Hides an index from TVM's bound inference, which then keeps the whole box, in whole vectors."""
    return tirx.call_pure_extern("int64", ONLY_IF, tirx.const(True, "bool"), index(local))


def blend(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """A select that is safe around guarded loads.

    TVM assumes a Select's condition inside its branches and drops the guards that it implies, yet it
    evaluates both branches.
    """
    bits = f"int{value.ty.dtype.bits}"
    mask = tirx.Select(condition, tirx.const(-1, bits), tirx.const(0, bits))
    kept, other = (tirx.reinterpret(bits, part) for part in (value, otherwise))
    return tirx.reinterpret(value.ty.dtype, (kept & mask) | (other & ~mask))


def summed(windows: Sequence[Window], axes: Sequence[int], term: Term, dtype: str) -> Reduction:
    return Reduction(te.sum, tirx.const(0, dtype), windows, axes, term)
