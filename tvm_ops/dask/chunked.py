"""Turns an operator into one over chunks. Its own resolver checks the whole call beforehand."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize

from tvm_ops import dispatch
from tvm_ops.dask.graph import check_chunked, map_windows
from tvm_ops.dask.halos import Chunk, chunks_of
from tvm_ops.dispatch.choice import BACKENDS
from tvm_ops.ops import public
from tvm_ops.ops.call import resolved
from tvm_ops.problem import arguments
from tvm_ops.problem.axes import in_3d
from tvm_ops.problem.base import CHANNEL_BLOCKS, Axis
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pool
from tvm_ops.problem.sizes import ceil_div


def chunked(name: str) -> Callable[..., Any]:
    def operator(x: Any, *args: Any, chunks: Any = None, **kwargs: Any) -> Any:
        return _apply(name, x, args, kwargs, chunks)

    operator.__name__ = operator.__qualname__ = name
    operator.__module__ = "tvm_ops.dask"
    operator.__doc__ = f"tvm_ops.{name} of a Dask array. `chunks` sets the result's spatial chunk sizes."
    return operator


def _apply(name: str, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any], chunks: Any) -> Any:
    check_chunked(x)
    args, kwargs = dask.compute(args, kwargs)  # a weight may be a Dask array too
    operator = getattr(public, name)
    given = inspect.signature(operator).bind(x, *args, **kwargs).arguments
    for option in ("out", "return_indices"):
        if given.get(option) is not None and given[option] is not False:
            raise ValueError(f"{option} is not supported on a Dask array")
    backend = arguments.one_of("backend", given.get("backend", "auto"), BACKENDS)
    placeholder = np.broadcast_to(np.zeros((), x.dtype), x.shape)
    (request,), arrays = resolved(operator, placeholder, *args, **kwargs)
    layer, form = request.layer, request.outputs[0]
    layout = arguments.layout_of("layout", given.get("layout", "NCDHW"), layer.rank)
    if layout in CHANNEL_BLOCKS:
        raise ValueError(f"layout must be NCDHW or NDHWC on a Dask array, not {layout}")
    if not x.size:
        return da.zeros(form.shape, dtype=form.numpy_dtype)

    problem = layer.problem("forward")
    assert isinstance(problem, Conv | Pool)
    transposed = isinstance(problem, Conv) and problem.contraction == "data"
    channel_axis, first = (x.ndim - 1, 1) if layout == "NDHWC" else (1, 2)
    spatial, axes = range(first, first + layer.rank), problem.axes[-layer.rank :]
    if chunks is None:
        chunks = [
            max(x.chunks[at]) * axis.stride if transposed else ceil_div(max(x.chunks[at]), axis.stride)
            for at, axis in zip(spatial, axes, strict=True)
        ]
        chunks = [
            form.shape[at] if x.numblocks[at] == 1 else n for at, n in zip(spatial, chunks, strict=True)
        ]
    lengths = arguments.per_axis("chunks", chunks, layer.rank, 1, arguments.MAX_EXTENT)
    cuts = {at: chunks_of(axis, transposed, n) for at, axis, n in zip(spatial, axes, lengths, strict=True)}

    reads = [_nonempty_chunks(sizes) for sizes in x.chunks]
    result_chunks = [tuple(filter(None, sizes)) for sizes in x.chunks]
    if isinstance(problem, Conv):
        reads[channel_axis] = [slice(0, x.shape[channel_axis])]
        result_chunks[channel_axis] = (form.shape[channel_axis],)
    for at, cut in cuts.items():
        reads[at], result_chunks[at] = [chunk.reads for chunk in cut], tuple(chunk.results for chunk in cut)
    others = [
        each.copy_of(arrays[argument]).ravel("K")
        for argument, each in request.inputs.items()
        if argument != "x"
    ]

    def task_at(index: tuple[int, ...]) -> Callable[..., np.ndarray]:
        own = {at: cut[index[at]] for at, cut in cuts.items()}
        return partial(_run_block, problem, channel_axis, layer.algorithm, backend, own)

    token = tokenize(x, repr(problem), channel_axis, lengths, layer.algorithm, backend, others)
    return map_windows(task_at, x, reads, others, tuple(result_chunks), form.numpy_dtype, f"{name}-{token}")


def _nonempty_chunks(sizes: tuple[int, ...]) -> list[slice]:
    """Slicing leaves chunks of size zero behind, which no kernel takes."""
    return [slice(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True) if size]


def _run_block(
    whole: Conv | Pool, channel_axis: int, algorithm: str, backend: str,
    own: dict[int, Chunk], block: np.ndarray, *others: np.ndarray,
) -> np.ndarray:  # fmt: skip
    problem = replace(
        whole, batch=len(block), axes=in_3d(tuple(chunk.axis for chunk in own.values()), Axis())
    )
    if isinstance(problem, Pool):
        problem = replace(problem, channels=block.shape[channel_axis])
    (result,) = dispatch.run_problem(problem, [block, *others], algorithm, backend)
    shape = {0: len(block), channel_axis: -1} | {at: chunk.results for at, chunk in own.items()}
    return result.reshape([shape[at] for at in range(block.ndim)])
