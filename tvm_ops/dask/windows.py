"""`sliding_window` over chunks. Each chunk of the result runs all the windows that reach it, in the order of
the call in memory, so it needs nothing from its neighbours and has the same bits."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tvm_ops.dask.graph import check_chunked, map_windows
from tvm_ops.predict import kernels
from tvm_ops.predict.sliding import SlidingWindow, networks_of
from tvm_ops.predict.windows import Network
from tvm_ops.problem import arguments
from tvm_ops.problem.sizes import ceil_div, round_up

_LEAST_PATCHES = 2  # along a chunk's edge, since a window across two chunks runs for both


@dataclass(frozen=True)
class _Shared:
    """What every task needs. It travels to a worker once."""

    sliding: SlidingWindow
    networks: Sequence[Network]


def sliding_window(
    model: Any, x: Any, patch: int | Sequence[int], *, overlap: float | Sequence[float] = 0.5,
    blend: str = "gaussian", mirror: int | Sequence[int] = (), labels: bool = False,
    size: int | Sequence[int] | None = None, progress: bool = True, chunks: int | Sequence[int] | None = None,
) -> Any:  # fmt: skip
    """tvm_ops.sliding_window of a Dask array. `chunks` sets the result's spatial chunk sizes.

    The model runs once here, on a window of zeros, to tell its classes.
    """
    check_chunked(x)
    sliding = SlidingWindow.of(x.shape, x.dtype, patch, overlap, blend, mirror, labels, size)
    networks, axes = networks_of(model, sliding.rank, as_tensor=False), range(-sliding.rank, 0)
    if chunks is None:
        chunks = [_default_chunk(sliding, axis, x.chunks[axis]) for axis in axes]
    lengths = arguments.per_axis("chunks", chunks, sliding.rank, 1, arguments.MAX_EXTENT)
    kernels.compile_together(sliding.problems(), arguments.flag("progress", progress))
    classes = networks[0](np.zeros((1, x.shape[1], *sliding.windows.weights.shape), np.float32)).shape[1]

    outs = [_runs(len(sliding.taps[axis]), lengths[axis]) for axis in axes]
    reads = [[sliding.cells_behind(axis, each, x.shape[axis]) for each in outs[axis]] for axis in axes]

    def function_at(index: tuple[int, ...]) -> Callable[..., np.ndarray]:
        box, origin = ([each[axis][index[axis]] for axis in axes] for each in (outs, reads))
        return partial(_run_block, box, [cells.start for cells in origin])

    spatial = (tuple(each.stop - each.start for each in own) for own in outs)
    result = map_windows(
        function_at, x, [_runs(len(x), 1), [slice(0, x.shape[1])], *reads], [_Shared(sliding, networks)],
        ((1,) * len(x), (1 if sliding.labels else classes,), *spatial),
        np.dtype(kernels.label_dtype(classes) if sliding.labels else "float32"),
        f"sliding_window-{uuid.uuid4().hex}",  # a function's name or pickle need not tell what it computes
    )  # fmt: skip
    return result[:, 0] if sliding.labels else result


def _default_chunk(sliding: SlidingWindow, axis: int, given: Sequence[int]) -> int:
    """x's own, in whole steps from window to window, with which the fewest windows cross into the next."""
    starts, out = sliding.windows.starts[axis], len(sliding.taps[axis])
    if len(starts) == 1:
        return out
    least = _LEAST_PATCHES * sliding.windows.weights.shape[axis]
    return min(ceil_div(round_up(max(*given, least), starts[1] - starts[0]) * out, sum(given)), out)


def _runs(count: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, count)) for first in range(0, count, length)]


def _run_block(box: Sequence[slice], origin: Sequence[int], block: np.ndarray, shared: _Shared) -> np.ndarray:
    result = shared.sliding.within(box, origin).run(shared.networks, np.asarray(block))
    return result[:, None] if shared.sliding.labels else result
