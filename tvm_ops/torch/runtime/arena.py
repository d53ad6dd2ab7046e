"""Memory for a network's tensors: one region, in which a tensor of any size reuses the pages of dead ones.

A pool of whole buffers would keep some of every size, which is far more than is ever alive at once.
"""

import bisect
import collections
import functools
import mmap
import threading
import weakref

import numpy as np

from tvm_ops.machine.system import map_pages
from tvm_ops.problem.sizes import round_up
from tvm_ops.runtime import limits, memory

ARENA_BYTES = 1 << 30  # only the pages that were ever used are resident
_MOST_OF_SPARE = 0.25  # under ulimit -v


class Arena:
    """First fit, so that use stays near the start."""

    def __init__(self, nbytes: int) -> None:
        self._memory = map_pages(nbytes)
        self._free = [(0, nbytes)]  # starts and ends, in order
        # An array may die in a collection inside `allocate`, so its range only joins this queue.
        self._returned: collections.deque[tuple[int, int]] = collections.deque()
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> np.ndarray | None:
        """None if there is no room or another thread is here. A forked child could wait for that for ever."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            taken = self._take(round_up(nbytes, mmap.PAGESIZE))
        finally:
            self._lock.release()
        if not taken:
            return None
        array = np.frombuffer(self._memory, np.uint8, nbytes, taken[0])  # the base of all its views
        weakref.finalize(array, self._returned.append, taken).atexit = False
        return array

    def _take(self, nbytes: int) -> tuple[int, int] | None:
        free = self._free
        while self._returned:
            start, end = self._returned.popleft()
            at = bisect.bisect(free, (start, end))
            if at < len(free) and free[at][0] == end:
                end = free.pop(at)[1]
            if at and free[at - 1][1] == start:
                at -= 1
                start = free.pop(at)[0]
            free.insert(at, (start, end))
        for at, (start, end) in enumerate(free):
            if end - start >= nbytes:
                free[at : at + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                return start, start + nbytes
        return None


@functools.cache
def _arena(most_bytes: int) -> Arena:
    return Arena(int(min(most_bytes, _MOST_OF_SPARE * limits.spare_address_space() + mmap.PAGESIZE)))


def allocate(nbytes: int) -> np.ndarray:
    """Uninitialised bytes, aligned to 64."""
    array = _arena(ARENA_BYTES).allocate(max(nbytes, 1))
    try:
        return memory.allocate(nbytes) if array is None else array
    except MemoryError as error:
        raise RuntimeError(f"can't allocate memory: {error}") from None  # as PyTorch's allocator does
