"""Cuts one axis of a problem into chunks: which inputs each run of results needs, halo included."""

from dataclasses import dataclass, replace

from tvm_ops.problem.base import Axis
from tvm_ops.problem.sizes import ceil_div


@dataclass(frozen=True)
class Chunk:
    reads: slice
    results: int
    axis: Axis  # of the chunk as a problem of its own, padded only where the whole volume is


def chunks_of(axis: Axis, transposed: bool, length: int) -> list[Chunk]:
    """Runs of `length` results. All the inner ones are the same problem, so they share a kernel."""
    chunk, total = (_transposed, axis.size) if transposed else (_forward, axis.out)
    return [chunk(axis, start, min(length, total - start)) for start in range(0, total, length)]


def _forward(axis: Axis, start: int, results: int) -> Chunk:
    first = start * axis.stride - axis.before
    cells = _within(first, first + axis.span(results), axis.size)
    return Chunk(
        cells, results, replace(axis, size=cells.stop - cells.start, out=results, before=cells.start - first)
    )


def _transposed(axis: Axis, start: int, results: int) -> Chunk:
    shifted = start + axis.before
    first, stop = ceil_div(shifted - axis.reach + 1, axis.stride), (shifted + results - 1) // axis.stride + 1
    windows = _within(first, stop, axis.out)
    before = shifted - windows.start * axis.stride
    return Chunk(
        windows, results, replace(axis, size=results, out=windows.stop - windows.start, before=before)
    )


def _within(start: int, stop: int, extent: int) -> slice:
    """Never empty: a chunk that lies wholly in padding reads one cell, which no tap reaches."""
    start = min(max(start, 0), extent - 1)
    return slice(start, min(max(stop, start + 1), extent))
