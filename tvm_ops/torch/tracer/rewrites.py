"""Functions that read sizes in C++ or in PyTorch's exporter, rewritten to read them in Python."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(input.select(dim, index) for index in range(input.size(dim)))


def _split(
    input: Tensor, split_size: Any = None, dim: int = 0, split_sizes: Any = None
) -> tuple[Tensor, ...]:
    lengths, size = split_size if split_sizes is None else split_sizes, input.size(dim)
    if not isinstance(lengths, Sequence):
        full = int((size - 1) // lengths)
        lengths = [lengths] * full + [size - lengths * full]
    elif sum(lengths) != size:
        raise RuntimeError(f"the parts {lengths} do not add up to {size}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(input.narrow(dim, start, length) for start, length in zip(starts, lengths, strict=False))


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    size = input.size(dim)
    share = (size + chunks - 1) // chunks
    last = size - share * (chunks - 1)
    return _split(input, [share] * (chunks - 1) + [last] if last > 0 else share, dim)


def _squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    given = dims[0] if len(dims) == 1 else dims or dim
    axes = range(input.ndim) if given is None else given if isinstance(given, Sequence) else [given]
    dropped = {axis % input.ndim for axis in axes if input.ndim and input.size(axis) == 1}
    return input.view([size for axis, size in enumerate(input.shape) if axis not in dropped])


def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    """The exporter's slices hold only for a shift within the axis."""
    shifts, dims = (each if isinstance(each, Sequence) else [each] for each in (shifts, dims))
    if not dims:
        return _roll(input.flatten(), shifts, 0).view(input.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.size(dim)
        if shift := shift % size:
            input = torch.cat(
                [input.narrow(dim, size - shift, shift), input.narrow(dim, 0, size - shift)], dim
            )
    return input.clone()


REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split),
    **dict.fromkeys(("chunk", "unsafe_chunk"), _chunk),
    "unbind": _unbind,
    "squeeze": _squeeze,
    "roll": _roll,
    "sym_int": math.trunc,
}


def with_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    """A normalisation's arguments. The exporter would make these two from a size that it may not know."""
    ones = torch.ones(int(x.size(1)), dtype=x.dtype)
    return x, ones if weight is None else weight, ones * 0 if bias is None else bias, *rest
