"""Results and scratch that are aligned and already mapped.

A fresh page costs a fault and its zeroing, which for a fast kernel is as much as the arithmetic. So a
result's buffer comes back to a pool when the last array on it dies. NumPy asks for huge pages itself.
"""

import contextlib
import threading

import numpy as np

from tvm_ops.problem.sizes import round_up
from tvm_ops.runtime import limits

ALIGNMENT = 64
POOLED_FROM_BYTES = 64 << 10  # malloc recycles smaller buffers well enough
POOL_BYTES = 512 << 20
POOL_BUFFERS = 256
_CHECKED_FROM_BYTES = 64 << 20  # whose page faults take far longer than the check


class _Buffer:
    def __init__(self, nbytes: int) -> None:
        if nbytes >= _CHECKED_FROM_BYTES:
            limits.check_fits(nbytes, "an array of this call")
        self.nbytes = nbytes
        self.memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        self.address = round_up(self.memory.ctypes.data, ALIGNMENT)


# Oldest first. There is no lock, since a lease may end inside a collection on a thread that would hold
# it; each list operation is atomic, and only the thread whose `remove` succeeds takes a buffer.
_idle: list[_Buffer] = []


class _Lease:
    """The base object of every array on a buffer."""

    def __init__(self, buffer: _Buffer, nbytes: int) -> None:
        self._buffer, self._pool, self._limits = buffer, _idle, (POOL_BYTES, POOL_BUFFERS)
        data = (buffer.address, False)
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": data}

    def __del__(self) -> None:
        # At exit the module's globals may be gone.
        pool, (most_bytes, most_buffers) = self._pool, self._limits
        if self._buffer.nbytes <= most_bytes:
            pool.append(self._buffer)
        while len(pool) > most_buffers or sum([buffer.nbytes for buffer in pool[:]]) > most_bytes:
            del pool[:1]


def allocate(nbytes: int) -> np.ndarray:
    """Uninitialised bytes, aligned to 64."""
    # Eight sizes an octave, so that volumes of nearly the same size share buffers.
    wanted = round_up(nbytes, 1 << max(nbytes.bit_length() - 4, 6))
    try:
        buffer = _take_idle(wanted) or _Buffer(wanted)
    except MemoryError:
        release_idle()
        buffer = _Buffer(nbytes)
    return np.asarray(_Lease(buffer, nbytes))


def _take_idle(nbytes: int) -> _Buffer | None:
    for buffer in _idle[::-1]:
        if buffer.nbytes == nbytes:
            with contextlib.suppress(ValueError):
                _idle.remove(buffer)
                return buffer
    return None


def release_idle() -> None:
    _idle.clear()


def idle_bytes() -> int:
    return sum(buffer.nbytes for buffer in _idle[:])


class _Scratch(threading.local):
    memory: np.ndarray | None = None
    nbytes = -1
    address = 0


_scratch = _Scratch()


def scratch(nbytes: int) -> int:
    """The address of this thread's scratch, which stays valid until the thread asks for more."""
    if _scratch.nbytes < nbytes:
        _scratch.memory, _scratch.nbytes = None, -1
        _scratch.memory = memory = allocate(max(nbytes, POOLED_FROM_BYTES))
        _scratch.nbytes, _scratch.address = memory.size, memory.ctypes.data
    return _scratch.address
