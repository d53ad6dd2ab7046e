"""Cuts one axis of a problem into pieces: which inputs each run of results needs, halo included."""

from dataclasses import dataclass, replace

from tvm_ops.problem.base import Axis
from tvm_ops.problem.sizes import ceil_div


@dataclass(frozen=True)
class Piece:
    reads: slice
    results: int
    axis: Axis  # of the piece as a problem of its own, padded only where the whole volume is


def pieces_of(axis: Axis, transposed: bool, length: int) -> list[Piece]:
    """Runs of `length` results. All the inner ones are the same problem, so they share a kernel."""
    piece, total = (_spreading, axis.size) if transposed else (_gathering, axis.out)
    return [piece(axis, start, min(length, total - start)) for start in range(0, total, length)]


def _gathering(axis: Axis, start: int, results: int) -> Piece:
    first = start * axis.stride - axis.before
    cells = _within(first, first + axis.span(results), axis.size)
    return Piece(
        cells, results, replace(axis, size=cells.stop - cells.start, out=results, before=cells.start - first)
    )


def _spreading(axis: Axis, start: int, results: int) -> Piece:
    shifted = start + axis.before
    first, stop = ceil_div(shifted - axis.reach + 1, axis.stride), (shifted + results - 1) // axis.stride + 1
    windows = _within(first, stop, axis.out)
    before = shifted - windows.start * axis.stride
    return Piece(
        windows, results, replace(axis, size=results, out=windows.stop - windows.start, before=before)
    )


def _within(start: int, stop: int, extent: int) -> slice:
    """Never empty: a piece that lies wholly in padding reads one cell, which no tap reaches."""
    start = min(max(start, 0), extent - 1)
    return slice(start, min(max(stop, start + 1), extent))
