"""A volume that need not be in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

SLAB_BYTES = 16 << 20  # of a temporary array, unless one plane is larger


class Volume(Protocol):
    """(channels, depth, height, width). `volume[:, a:b]` gives those planes as an array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: Any, /) -> np.ndarray: ...


class LazyVolume:
    """`fill(slab, planes)` computes those planes when they are asked for."""

    def __init__(self, shape: Sequence[int], dtype: Any, fill: Callable[[np.ndarray, slice], None]) -> None:
        self.shape, self.dtype, self._fill = tuple(shape), np.dtype(dtype), fill

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        channels, depth, *plane = self.shape
        slab = np.empty((channels, len(range(depth)[index[1]]), *plane), self.dtype)
        self._fill(slab, index[1])
        return slab[index[0]]


def slabs(count: int, item_bytes: float) -> Iterator[slice]:
    """Runs of those items that fit SLAB_BYTES."""
    step = max(1, int(SLAB_BYTES // item_bytes))
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
