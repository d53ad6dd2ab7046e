"""Small constant matrices applied along each axis of a tile."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_ops.kernels.stages.markers import Expr, Tensor, dtype_of, stage
from tvm_ops.kernels.winograd.transforms import is_identity

# (which tile, (d, h, w) within it, channel) -> value
Read = Callable[[Sequence[Expr], Sequence[Expr], Expr], Expr]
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


def _along(
    matrix: np.ndarray, axis: int, read: Read, tile: Sequence[Expr], at: Sequence[Expr], channel: Expr
) -> Expr:
    """Unrolling the axis folds the selection of a row away."""
    cells = [read(tile, (*at[:axis], cell, *at[axis + 1 :]), channel) for cell in range(matrix.shape[1])]
    value = _row(matrix, len(matrix) - 1, cells)
    for which in reversed(range(len(matrix) - 1)):
        value = tirx.Select(tirx.EQ(at[axis], tirx.IntImm("int64", which)), _row(matrix, which, cells), value)
    return value


def reader(tensor: Tensor) -> Read:
    return lambda tile, at, channel: tensor[(*tile, *at, channel)]


def tile_stage(name: str, tiles: Sequence[int], extents: Sequence[int], channels: int, read: Read) -> Tensor:
    return stage(name, (*tiles, *extents, channels), lambda *i: read(i[:-4], i[-4:-1], i[-1]))


@dataclass(frozen=True)
class Separable:
    """One pass for each axis that needs one. All but the last are stages; the consumer does that one by
    calling `read`. `loaded` is a stage that holds the input of one first pass in registers."""

    axes: tuple[int, ...]
    stages: tuple[Tensor, ...]
    loaded: Tensor | None
    read: Read
    extents: tuple[int, ...]
    lanes: int


def separable(
    name: str,
    matrices: Sequence[np.ndarray],
    order: Sequence[int],
    read: Read,
    tiles: Sequence[int],
    channels: int,
    lanes: int,
    costly_read: bool = False,
) -> Separable:
    axes = [axis for axis in order if not is_identity(matrices[axis])] or [2]
    extents = [matrix.shape[1] for matrix in matrices]
    loaded = tile_stage(f"{name}_loaded", tiles, extents, channels, read) if costly_read else None
    read = read if loaded is None else reader(loaded)
    stages = []
    for axis in axes:
        extents[axis] = len(matrices[axis])
        read = functools.partial(_along, matrices[axis], axis, read)
        if axis != axes[-1]:
            stages.append(tile_stage(f"{name}_{'dhw'[axis]}", tiles, extents, channels, read))
            read = reader(stages[-1])
    return Separable(tuple(axes), tuple(stages), loaded, read, tuple(extents), lanes)
