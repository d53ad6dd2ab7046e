"""Stages over the tiles of a Tiling, written in the coordinates of the whole volume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import te, tirx

from tvm_ops.kernels.stages.markers import ONLY_IF, Expr, Tensor, all_of, index, only_if, over, stage
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.tiling import C, D, Extents, H, Tiling, W
from tvm_ops.kernels.tiled.windows import Window


@dataclass(frozen=True)
class Point:
    """A place in a volume, as one task sees it."""

    task: tuple[Expr, ...]
    at: tuple[Expr, ...]  # along C, D, H and W

    @property
    def coordinates(self) -> tuple[Expr, ...]:
        return (self.task[0], *self.at)

    def moved(self, axis: int, to: Expr) -> "Point":
        return Point(self.task, (*self.at[:axis], to, *self.at[axis + 1 :]))


Field = Callable[[Point], Expr]
Term = Callable[[Point, Point], Expr]  # of a position and of the source cell under one of its taps


@dataclass(frozen=True)
class Box:
    """The part of a volume that a task needs. It may stick out of the volume."""

    volume: Extents
    extents: Extents
    origin: Callable[[Sequence[Expr]], list[Expr]]  # of a task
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
    """For the schedule: a stage, and the reductions that it holds in registers with their tap counts."""

    tensor: Tensor
    width: int
    reductions: list[tuple[str, int]]


@dataclass
class Tiles:
    """Writes stages, and lists them in `nests` with the result last.

    Along the lane axis a stage fills all of its box. Along the others it skips what lies outside the volume.
    """

    tiling: Tiling
    nests: list[Nest] = field(default_factory=list)
    _pending: list[tuple[str, int]] = field(default_factory=list)

    def result_box(self, period: int = 1) -> Box:
        tiling = self.tiling

        def origin(task: Sequence[Expr]) -> list[Expr]:
            return [
                task[1 + self.tiling.task_order.index(axis)] * extent
                for axis, extent in enumerate(tiling.tile)
            ]

        return Box(tiling.whole, tiling.tile, origin, tiling.width(tiling.tile[tiling.lane_axis], period))

    def source_box(self, box: Box, windows: Sequence[Window], axes: Sequence[int]) -> Box:
        """What `box` gathers from along `axes`."""

        def origin(task: Sequence[Expr]) -> list[Expr]:
            return [
                windows[axis].cell(at, 0) if axis in axes else at for axis, at in enumerate(box.origin(task))
            ]

        extents = self.tiling.under(box.extents, windows, axes)
        volume = tuple(windows[axis].size if axis in axes else size for axis, size in enumerate(box.volume))
        lanes = self.tiling.lane_axis
        return Box(volume, extents, origin, self.tiling.width(extents[lanes]) if lanes in axes else box.width)

    def lane_inside(self, point: Point, volume: Sequence[int]) -> Expr:
        at = index(point.at[self.tiling.lane_axis])
        return all_of(at >= 0, at < volume[self.tiling.lane_axis])

    def reader(self, view: View, dtype: str, fill: float = 0) -> Field:
        volume = view.strided.shape[1:]
        return lambda point: view.read(point.coordinates, dtype, self.lane_inside(point, volume), fill)

    def write(self, view: View, point: Point, value: Expr) -> Expr:
        valid = self.lane_inside(point, view.strided.shape[1:])
        return view.write(point.coordinates, value, valid, self.tiling.stream)

    def reduce(self, name: str, box: Box, reduction: Reduction) -> Field:
        """A reduction for the next stage over `box`, which may read it only at its own point."""
        windows, lane_axis = reduction.windows, self.tiling.lane_axis
        taps = {axis: over(windows[axis].taps, f"tap{axis}") for axis in reduction.axes}

        def body(point: Point) -> Expr:
            at, needed, lane_hits = list(point.at), [self._inside(point, box)], []
            for axis, tap in taps.items():
                at[axis] = index(windows[axis].cell(point.at[axis], tap))
                hits = windows[axis].hits(point.at[axis], tap)
                if axis == lane_axis:
                    lane_hits = hits
                else:
                    needed += [*hits, at[axis] >= 0, at[axis] < windows[axis].size]
            term = reduction.term(point, replace(point, at=tuple(at)))
            if lane_hits:
                term = blend(all_of(*lane_hits), term, reduction.identity)
            return reduction.reducer(only_if(all_of(*needed), term), axis=list(taps.values()))

        tensor = self._tensor(name, box, body)
        self._pending.append((tensor.op.name, len(taps)))
        return lambda point: tensor(*point.task, *self._local(point, box))

    def stage(self, name: str, box: Box, body: Field) -> Field:
        """`body` computed once for each task, in a buffer."""
        tensor = self.result(name, box, body)
        return lambda point: tensor(*point.task, *map(anywhere, self._local(point, box)))

    def result(self, name: str, box: Box, body: Field) -> Tensor:
        tensor = self._tensor(name, box, lambda point: only_if(self._inside(point, box), body(point)))
        self.nests.append(Nest(tensor, box.width, self._pending))
        self._pending = []
        return tensor

    @property
    def _order(self) -> tuple[int, ...]:
        return (C, D, H, W) if self.tiling.lane_axis == W else (D, H, W, C)

    def _inside(self, point: Point, box: Box) -> Expr:
        bounds = ((point.at[axis], box.volume[axis]) for axis in self._order[:-1])
        return all_of(*(test for at, size in bounds for test in (at >= 0, at < size)))

    def _local(self, point: Point, box: Box) -> list[Expr]:
        origin = box.origin(point.task)
        return [point.at[axis] - origin[axis] for axis in self._order]

    def _tensor(self, name: str, box: Box, body: Field) -> Tensor:
        def at_indices(*indices: Expr) -> Expr:
            task, local = indices[:5], dict(zip(self._order, indices[5:], strict=True))
            return body(Point(task, tuple(at + local[axis] for axis, at in enumerate(box.origin(task)))))

        tasks = (self.tiling.batch, *(self.tiling.counts[axis] for axis in self.tiling.task_order))
        shape = (*tasks, *(box.extents[axis] for axis in self._order))
        return stage(f"{name}{len(self.nests)}", shape, at_indices)


def anywhere(local: Expr) -> Expr:
    """Hides an index from TVM's bound inference, which then computes the whole box, in whole vectors."""
    return tirx.call_pure_extern("int64", ONLY_IF, tirx.const(True, "bool"), local)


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
