"""Writes the tasks that cut an array into overlapping blocks and run a function on each.

Dask's own slicing, rechunking and joining would each walk over all the chunks, once for every piece.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

Index = tuple[int, ...]
Tasks = dict[Any, Any]


def check_chunked(x: Any) -> None:
    if not isinstance(x, da.Array):
        raise TypeError(f"x must be a Dask array, not {type(x).__name__}; dask.array.from_array makes one")
    if np.isnan(x.shape).any():
        raise ValueError("x has chunks of unknown size; call x.compute_chunk_sizes() first")


def map_windows(
    function_at: Callable[[Index], Callable[..., np.ndarray]],
    x: Any,
    reads: Sequence[Sequence[slice]],
    constants: Sequence[Any],
    chunks: tuple[tuple[int, ...], ...],
    dtype: np.dtype,
    name: str,
) -> Any:
    """The array whose block at an index is function_at(index)(its `reads` of x on each axis, *constants)."""
    tasks: Tasks = {(f"constant-{name}", at): constant for at, constant in enumerate(constants)}
    constant_keys = list(tasks)
    blocks = _keys_by_index(x)
    for axis, windows in enumerate(reads):
        blocks = _regroup(tasks, blocks, axis, _parts(x.chunks[axis], windows), name)
    result = da.empty(tuple(map(sum, chunks)), chunks=chunks, dtype=dtype, name=name)
    for index, key in _keys_by_index(result).items():
        tasks[key] = (function_at(index), blocks[index], *constant_keys)
    # The one way from a graph to an array that holds with `array.query-planning` and without.
    rebuild, arguments = result.__dask_postpersist__()
    return rebuild(HighLevelGraph.from_collections(name, tasks, [x]), *arguments)


def _keys_by_index(array: Any) -> dict[Index, Any]:
    return {key[1:]: key for key in flatten(array.__dask_keys__())}


def _parts(chunks: Sequence[int], windows: Sequence[slice]) -> list[list[tuple[int, slice | None]]]:
    """For each window, the chunks under it, each with the cells to take or None for all."""
    edges, found = [0, *itertools.accumulate(chunks)], []
    for window in windows:
        parts = []
        for chunk in range(
            bisect.bisect_right(edges, window.start) - 1, bisect.bisect_left(edges, window.stop)
        ):
            start, stop = max(window.start - edges[chunk], 0), min(window.stop - edges[chunk], chunks[chunk])
            parts.append((chunk, None if stop - start == chunks[chunk] else slice(start, stop)))
        found.append(parts)
    return found


def _regroup(
    tasks: Tasks,
    blocks: dict[Index, Any],
    axis: int,
    windows: list[list[tuple[int, slice | None]]],
    name: str,
) -> dict[Index, Any]:
    """Adds the tasks that turn the chunks of one axis into its windows.

    A halo is cut in a task of its own, so that only the halo travels between workers.
    """
    cut_name, join_name = f"halo{axis}-{name}", f"window{axis}-{name}"
    join, regrouped = partial(np.concatenate, axis=axis), {}
    lines = [(index[:axis], index[axis + 1 :]) for index in blocks if index[axis] == 0]
    for at, parts in enumerate(windows):
        cuts = [(chunk, cells and partial(_cut, axis, cells)) for chunk, cells in parts]
        for before, after in lines:
            index, keys = (*before, at, *after), []
            for chunk, cut in cuts:
                keys.append(blocks[*before, chunk, *after])
                if cut:
                    tasks[cut_name, *index, chunk] = (cut, keys.pop())
                    keys.append((cut_name, *index, chunk))
            if len(keys) > 1:
                tasks[join_name, *index] = (join, keys)
            regrouped[index] = (join_name, *index) if len(keys) > 1 else keys[0]
    return regrouped


def _cut(axis: int, cells: slice, block: np.ndarray) -> np.ndarray:
    """A copy, since a view would keep the whole block in memory."""
    return block[(slice(None),) * axis + (cells,)].copy()
