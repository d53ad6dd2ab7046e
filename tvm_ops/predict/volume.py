"""A volume that need not be in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

SLAB_BYTES = 16 << 20  # of a temporary array, unless one plane is larger


class LazyVolume:
    """(channels, depth, height, width). `volume[:, a:b]` has `fill(slab, planes)` compute those planes."""

    def __init__(self, shape: Sequence[int], dtype: Any, fill: Callable[[np.ndarray, slice], None]) -> None:
        self.shape, self.dtype, self._fill = tuple(shape), np.dtype(dtype), fill

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        channels, depth, *plane = self.shape
        slab = np.empty((channels, len(range(depth)[index[1]]), *plane), self.dtype)
        self._fill(slab, index[1])
        return slab[index[0]]


Volume = np.ndarray | LazyVolume


def slabs(count: int, item_bytes: float) -> Iterator[slice]:
    """Runs of those items that fit SLAB_BYTES."""
    step = max(1, int(SLAB_BYTES // item_bytes))
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
