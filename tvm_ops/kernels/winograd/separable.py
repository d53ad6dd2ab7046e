"""Small constant matrices applied along each axis of a tile."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Axes, Stage, chosen, each, stage
from tvm_ops.kernels.stages.markers import Expr, dtype_of
from tvm_ops.kernels.winograd.transforms import is_identity

Read = Callable[[At], Expr]  # of a tile, its cell_d, cell_h and cell_w, and a channel
# Takes a line of cells that a first step reads, whether this is the line's first point, and that point.
Watch = Callable[[At, Sequence[Expr], Expr, Expr], Expr]
Term = tuple[float, Expr]


def _combined(terms: Sequence[Term]) -> Expr:
    """A weighted sum that starts from a term of weight one, so that each other term costs one instruction."""
    total = None
    for weight, value in sorted(terms, key=lambda term: (term[0] != 1, term[0] == -1)):
        if total is not None and abs(weight) == 1:
            total = total + value if weight > 0 else total - value
        else:
            scaled = (
                value
                if weight == 1
                else value
                * tirx.const(round(weight) if dtype_of(value) == "int32" else weight, dtype_of(value))
            )
            total = scaled if total is None else scaled + total
    return total


def _mirror(vectors: np.ndarray, which: int) -> int | None:
    """Another of the vectors that differs from this one only in some signs."""
    own = vectors[which]
    alike = (at for at, other in enumerate(vectors) if np.array_equal(abs(other), abs(own)))
    return next((at for at in alike if abs(vectors[at] @ own) < (own @ own) * (1 - 1e-9)), None)


def _row(matrix: np.ndarray, which: int, cells: Sequence[Expr]) -> Expr:
    """Written so that mirrored rows, or mirrored columns, have their sums in common."""
    row = matrix[which]
    if not row.any():
        return tirx.const(0, dtype_of(cells[0]))
    if (twin := _mirror(matrix, which)) is not None:
        terms = []
        for half in (row * (row == matrix[twin]), row * (row != matrix[twin])):
            factor = half[np.flatnonzero(half)[-1]]
            if dtype_of(cells[0]) == "int32" and (half % factor).any():
                factor = 1
            terms.append(
                (float(factor), _combined([(float(w / factor), cells[at]) for at, w in enumerate(half) if w]))
            )
        return _combined(terms)
    terms, left = [], np.flatnonzero(row).tolist()
    while left:
        column = left.pop(0)
        value, twin = cells[column], _mirror(matrix.T, column)
        if twin is not None and twin in left:
            left.remove(twin)
            value = (operator.add if row[twin] == row[column] else operator.sub)(value, cells[twin])
        terms.append((float(row[column]), value))
    return _combined(terms)


def _along(matrix: np.ndarray, axis: str, read: Read, watch: Watch | None, at: At) -> Expr:
    cells = [read(at.moved(**{axis: cell})) for cell in range(matrix.shape[1])]
    if isinstance(at[axis], int):
        return _row(matrix, at[axis], cells)
    value = chosen(at[axis], [_row(matrix, which, cells) for which in range(len(matrix))])
    used = [cell for cell, column in zip(cells, matrix.T, strict=True) if column.any()]
    return watch(at, used, at[axis] < 1, value) if watch else value


@dataclass(frozen=True)
class Separable:
    """One step for each axis that needs one. All but the last are stages; the consumer does that one by
    calling `read`. `loaded` is a stage that holds the input of one first step in registers, and
    `held` one that holds the output of a last step there."""

    axes: tuple[int, ...]
    stages: tuple[Stage, ...]
    loaded: Stage | None
    read: Read
    cells: Axes
    lanes: int
    held: Stage | None = None

    def holding(self, name: str, tiles: Axes, channels: int, read: Read) -> "Separable":
        """For a consumer that uses a cell in several branches, each of which would work it out again.
        `read` is this one's own, or a function of that."""
        held = stage(name, tiles | self.cells | {"channel": channels}, read)
        return replace(self, read=held, held=held)


def separable(
    name: str, matrices: Sequence[np.ndarray], order: Sequence[int], read: Read, tiles: Axes, channels: int,
    lanes: int, costly_read: bool = False, watch: Watch | None = None, parts: Axes | None = None,
    reducer: Any = None,
) -> Separable:  # fmt: skip
    """A costly `read` may give the terms of a reduction over `parts`."""
    axes = [axis for axis in order if not is_identity(matrices[axis])] or [2]
    cells, channel = each("cell", [matrix.shape[1] for matrix in matrices]), {"channel": channels}
    loaded = (
        stage(f"{name}_loaded", tiles | cells | channel, read, parts, reducer=reducer)
        if costly_read
        else None
    )
    read, stages = loaded or read, []
    for axis in axes:
        along = list(cells)[axis]
        cells = cells | {along: len(matrices[axis])}
        read = functools.partial(_along, matrices[axis], along, read, watch if axis == axes[0] else None)
        if axis != axes[-1]:
            stages.append(read := stage(f"{name}_{'dhw'[axis]}", tiles | cells | channel, read))
    return Separable(tuple(axes), tuple(stages), loaded, read, cells, lanes)
