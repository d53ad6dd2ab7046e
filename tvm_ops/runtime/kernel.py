"""A compiled kernel, called through ctypes. compiler/build.py describes its C interface."""

import _ctypes
import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from tvm_ops.runtime import cache, launcher, loader


class Kernel(Protocol):
    """`sizes` is the packed weight, the shared scratch and the scratch per thread, in bytes."""

    sizes: tuple[int, int, int]

    def pack(self, scratch: int, threads: int, weight: int, packed: int, /) -> int: ...

    def run(self, scratch: int, threads: int, /, *addresses: int) -> int: ...


@functools.cache
def _prototype(addresses: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * addresses)


class LibraryKernel:
    """The functions <symbol>_pack and <symbol>_run of a library."""

    def __init__(self, library: ctypes.CDLL, symbol: str = "tvm_ops", unload: bool = False) -> None:
        """With `unload`, the library is closed when this object dies."""
        self._library, self._symbol = library, symbol
        self._functions: dict[int, Any] = {}
        packed, shared, per_thread = (ctypes.c_int64 * 3).in_dll(library, f"{symbol}_sizes")
        self.sizes: tuple[int, int, int] = (packed, shared, per_thread)
        if unload:
            weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False  # type: ignore[attr-defined]

    @functools.cached_property
    def _pack(self) -> Any:
        return _prototype(2)((f"{self._symbol}_pack", self._library))

    def pack(self, scratch: int, threads: int, weight: int, packed: int, /) -> int:
        status = self._pack(scratch, threads, weight, packed)
        return status and _unless_interrupted(status)

    def run(self, scratch: int, threads: int, /, *addresses: int) -> int:
        count = len(addresses)
        if count not in self._functions:
            self._functions[count] = _prototype(count)((f"{self._symbol}_run", self._library))
        status = self._functions[count](scratch, threads, *addresses)
        return status and _unless_interrupted(status)


def _unless_interrupted(status: int) -> int:
    if status == launcher.INTERRUPTED:
        raise KeyboardInterrupt
    return status


def kernel_at(path: str | os.PathLike[str]) -> LibraryKernel:
    launcher.load()
    return LibraryKernel(loader.load(path), unload=True)


def cached_kernel(key: str, build: Callable[[], bytes]) -> LibraryKernel:
    launcher.load()
    return LibraryKernel(cache.library(key, build), unload=True)
