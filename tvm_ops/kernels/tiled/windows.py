"""Which cells of a source each position of a result gathers from, along one axis.

A gradient is gathered too, through the transposed window, so no two tasks ever add to one cell.
Positions and taps may be integers or TVM expressions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm_ops.problem.base import Axis
from tvm_ops.problem.pool import AdaptivePool, Pool, Pooling
from tvm_ops.problem.sizes import Extent, ceil_div, divides, is_open, smaller, surely

MOST_OPEN_TAPS = 4  # an adaptive pooling by a whole factor up to this slides, at an open size too


@dataclass(frozen=True)
class Window(ABC):
    size: Extent  # of the source
    out: Extent
    taps: Extent

    @abstractmethod
    def cell(self, position: Any, tap: Any) -> Any:
        """Never falls as either argument grows. It may lie outside the source."""

    def hits(self, position: Any, tap: Any) -> list[Any]:
        """The conditions under which the tap belongs to this position's window."""
        return []

    @abstractmethod
    def span(self, positions: Extent) -> Extent:
        """The most cells under a tile of that many positions."""

    @property
    def period(self) -> int:
        """Tiles that start at a multiple of this all have the same pattern of cells."""
        return 1

    @property
    def step(self) -> float:
        """How far the cells move from one position to the next."""
        return (self.cell(self.period, 0) - self.cell(0, 0)) / self.period

    @property
    def is_irregular(self) -> bool:
        """Whether it takes a division by an open size to find a position's cells."""
        return False

    @property
    def is_global(self) -> bool:
        """Whether the one position takes exactly the whole source."""
        ends = (self.cell(0, 0), self.cell(0, self.taps - 1))
        return self.out == 1 and self.taps == self.size and ends == (0, self.size - 1)

    @property
    def may_be_empty(self) -> bool:
        """Whether some position might have no tap inside the source."""
        return self.cell(0, self.taps - 1) < 0 or not surely(self.cell(self.out - 1, 0), self.size - 1)


@dataclass(frozen=True)
class Sliding(Window):
    axis: Axis

    @staticmethod
    def of(axis: Axis) -> "Sliding":
        return Sliding(axis.size, axis.out, axis.kernel, axis)

    def cell(self, position: Any, tap: Any) -> Any:
        return position * self.axis.stride + tap * self.axis.dilation - self.axis.before

    def span(self, positions: Extent) -> Extent:
        return self.axis.span(positions)

    @property
    def may_be_empty(self) -> bool:
        return super().may_be_empty or (
            min(self.taps, self.axis.dilation) > 1 and not surely(self.axis.dilation, self.size)
        )


@dataclass(frozen=True)
class Covering(Window):
    """The sliding windows that cover each cell."""

    axis: Axis

    @staticmethod
    def of(axis: Axis) -> "Covering":
        taps = ceil_div(axis.kernel, axis.stride) if axis.dilation == 1 else axis.kernel
        return Covering(axis.out, axis.size, 1 if axis.out == 1 else taps, axis)

    def cell(self, position: Any, tap: Any) -> Any:
        axis, back = self.axis, self.taps - 1 - tap
        if self.size == 1:
            return 0
        if axis.dilation == 1:
            return (position + axis.before) // axis.stride - back
        return (position + axis.before - back * axis.dilation) // axis.stride

    def hits(self, position: Any, tap: Any) -> list[Any]:
        axis, back, padded = self.axis, self.taps - 1 - tap, position + self.axis.before
        if self.size == 1:
            covers_all = axis.dilation == 1 and 0 <= axis.before <= axis.kernel - axis.size
            return [] if covers_all else [padded >= 0, padded < axis.reach, padded % axis.dilation < 1]
        if axis.dilation == 1:
            return [padded % axis.stride + back * axis.stride < axis.kernel]
        return [(padded - back * axis.dilation) % axis.stride < 1]

    def span(self, positions: Extent) -> Extent:
        aligned = self.cell(positions - 1, self.taps - 1) - self.cell(0, 0) + 1
        return aligned + (not divides(self.period, positions) and not surely(self.out, positions))

    @property
    def period(self) -> int:
        return 1 if self.size == 1 else self.axis.stride

    def phase(self, residue: int) -> Sliding | None:
        """The window of positions residue, residue + stride..., or None if nothing covers them."""
        axis = self.axis
        starts = (residue + axis.before - tap * axis.dilation for tap in reversed(range(axis.kernel)))
        cells = [start // axis.stride for start in starts if start % axis.stride == 0]
        if not cells:
            return None
        gap = axis.dilation // math.gcd(axis.dilation, axis.stride)
        return Sliding.of(Axis(self.size, ceil_div(self.out, axis.stride), len(cells), 1, gap, -cells[0]))


@dataclass(frozen=True)
class Adaptive(Window):
    """Its transpose is the same window with the sizes swapped. `lowered` fits an open size to a position."""

    lowered: Callable[[Extent], Any] = field(compare=False)

    @staticmethod
    def of(size: Extent, out: Extent, lowered: Callable[[Extent], Any]) -> "Adaptive":
        common = 1 if is_open(size) or is_open(out) else math.gcd(size, out)
        return Adaptive(size, out, smaller(size, ceil_div(size + out - common, out)), lowered)

    def cell(self, position: Any, tap: Any) -> Any:
        if 1 in (self.size, self.out):
            return tap
        return position * self.lowered(self.size) // self.lowered(self.out) + tap

    def hits(self, position: Any, tap: Any) -> list[Any]:
        return [] if 1 in (self.size, self.out) else [tap < self.length(position)]

    def length(self, position: Any) -> Any:
        size, out = self.lowered(self.size), self.lowered(self.out)
        return (position * size % out + size + out - 1) // out

    def span(self, positions: Extent) -> Extent:
        return (0 if self.size == 1 else ceil_div((positions - 1) * self.size, self.out)) + self.taps

    @property
    def period(self) -> int:
        return 1 if is_open(self.size) or is_open(self.out) else self.out // math.gcd(self.size, self.out)

    @property
    def step(self) -> float:
        return self.size / self.out

    @property
    def is_irregular(self) -> bool:
        return 1 not in (self.size, self.out) and is_open(self.size * self.out)

    @property
    def may_be_empty(self) -> bool:
        return False


def unchanged(extent: Extent) -> Sliding:
    return Sliding.of(Axis(extent, extent))


def forward_windows(
    problem: Pooling, lowered: Callable[[Extent], Any] = lambda size: size
) -> tuple[Window, ...]:
    """From x to y, along C, D, H and W."""
    if isinstance(problem, Pool):
        return (unchanged(problem.channels), *map(Sliding.of, problem.axes))
    assert isinstance(problem, AdaptivePool)
    windows: list[Window] = [unchanged(problem.channels)]
    for size, out in zip(problem.size, problem.out, strict=True):
        taps = next((taps for taps in range(1, MOST_OPEN_TAPS + 1) if taps * out == size), size // out)
        slides = not is_open(taps) and taps * out == size
        windows.append(Sliding.of(Axis(size, out, taps, taps)) if slides else Adaptive.of(size, out, lowered))
    return tuple(windows)


def transposed(windows: tuple[Window, ...]) -> tuple[Window, ...]:
    return tuple(
        Adaptive.of(window.out, window.size, window.lowered)
        if isinstance(window, Adaptive)
        else Covering.of(window.axis)  # type: ignore[attr-defined]
        for window in windows
    )
