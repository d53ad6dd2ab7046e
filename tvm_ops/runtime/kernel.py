"""A compiled kernel, called through ctypes. compiler/build.py describes its C interface."""

import _ctypes
import ctypes
import functools
import weakref
from typing import Any, Protocol


class Kernel(Protocol):
    """`sizes` is the packed weight, the shared scratch and the scratch per thread, in bytes."""

    sizes: tuple[int, int, int]

    def pack(self, scratch: int, threads: int, weight: int, packed: int, /) -> int: ...

    def run(self, scratch: int, threads: int, /, *addresses: int) -> int: ...


@functools.cache
def _keep_openmp_loaded() -> None:
    """Unloading the last kernel would else unload OpenMP from under its threads."""
    ctypes.CDLL("libgomp.so.1")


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
            _keep_openmp_loaded()
            weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False  # type: ignore[attr-defined]

    @functools.cached_property
    def _pack(self) -> Any:
        return _prototype(2)((f"{self._symbol}_pack", self._library))

    def pack(self, scratch: int, threads: int, weight: int, packed: int, /) -> int:
        return self._pack(scratch, threads, weight, packed)

    def run(self, scratch: int, threads: int, /, *addresses: int) -> int:
        count = len(addresses)
        if count not in self._functions:
            self._functions[count] = _prototype(count)((f"{self._symbol}_run", self._library))
        return self._functions[count](scratch, threads, *addresses)
