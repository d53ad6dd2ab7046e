"""A volume that need not be in memory."""

from collections.abc import Iterator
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


def slabs(count: int, item_bytes: float) -> Iterator[slice]:
    """Runs of those items that fit SLAB_BYTES."""
    step = max(1, int(SLAB_BYTES // item_bytes))
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
