"""The tables of the resampling kernels: which cells each cell of a resized axis reads, by what weights."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

ORDERS = (0, 1, 3)
_POLE = math.sqrt(3) - 2  # of the filter that turns samples into a cubic B-spline's coefficients


@dataclass(frozen=True)
class Taps:
    """Both arrays are indexed by the result's cell and then the tap."""

    cells: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, size: int, out: int, order: int, dtype: str = "float32") -> Self:
        """With cell centres aligned and edges repeated."""
        # Rounded in SciPy's steps, which decide the ties of order 0.
        centres = (np.arange(out)[:, None] + 0.5) * (size / out) - 0.5
        if order == 0 or size in (1, out):
            cells, weights = np.floor(centres + 0.5), np.ones((out, 1))
        elif order == 1:
            centres = centres.clip(0, size - 1)
            cells = np.hstack([np.floor(centres), np.ceil(centres)])
            # A cell that is met exactly is read twice, since a weight of zero would turn infinity into NaN.
            share = np.where(centres == cells[:, :1], 0.5, centres - cells[:, :1])
            weights = np.hstack([1 - share, share])
        else:
            reach = math.ceil(math.log(np.finfo(dtype).eps / 4, -_POLE)) + 1
            cells = np.floor(centres) + np.arange(1 - reach, reach + 1)
            weights = _cardinal_spline(centres - cells)
        return cls(cells.clip(0, size - 1).astype(np.int32), weights.astype(dtype))

    @property
    def count(self) -> int:
        return int(self.cells.shape[1])

    @property
    def span(self) -> slice:
        """The cells that it reads."""
        return slice(int(self.cells.min()), int(self.cells.max()) + 1)

    @property
    def is_identity(self) -> bool:
        """Whether it copies its span."""
        return self.count == 1 and bool((np.diff(self.cells[:, 0]) == 1).all())

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, outs: slice) -> Self:
        return type(self)(self.cells[outs], self.weights[outs])

    def counted_from(self, first: int) -> Self:
        return type(self)(self.cells - np.int32(first), self.weights)

    def wrapped(self, length: int) -> Self:
        """For a ring buffer."""
        return type(self)(self.cells % np.int32(length), self.weights)

    def paired(self) -> Self:
        """Of order 0 or 1, with exactly two taps."""
        return self if self.count == 2 else type(self)(self.cells.repeat(2, 1), self.weights.repeat(2, 1) / 2)


def _cardinal_spline(distance: np.ndarray) -> np.ndarray:
    """The cubic spline through a lone sample of one. It is the prefilter and the B-spline in one step, and
    falls by the pole's factor from cell to cell, so that a few dozen taps reach any precision."""
    total = np.zeros_like(distance)
    for knot in (np.floor(distance) + offset for offset in (-1, 0, 1, 2)):
        gap = np.abs(distance - knot)
        basis = ((2 - gap) ** 3 - 4 * np.maximum(1 - gap, 0) ** 3) / 6
        total += math.sqrt(3) * _POLE ** np.abs(knot) * basis
    return total
