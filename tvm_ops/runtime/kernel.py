"""A compiled kernel, called through ctypes. compiler/build.py describes its C interface."""

import _ctypes
import ctypes
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tvm_ops.problem.status import Status
from tvm_ops.runtime import cache, launcher, loader

forms = itertools.count(1)  # names for the ways to pack a weight, which keep no library loaded
PackedForms = dict[int, tuple[np.ndarray, int, int]]  # a buffer, its address and the packing's status


class Kernel(Protocol):
    """Code for one size. `sizes` is the packed weight, the shared scratch and a thread's, in bytes.

    `run` takes the problem's inputs and outputs, and then the packed weight if there is one.
    """

    sizes: tuple[int, int, int]

    def pack(self, scratch: int, threads: int, weight: int, packed: int, /) -> int: ...

    def run(self, scratch: int, threads: int, /, *addresses: int) -> int: ...


@functools.cache
def _prototype(addresses: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * addresses)


class Code:
    """The functions <symbol>_measure, _pack and _run of a library."""

    def __init__(self, library: ctypes.CDLL, symbol: str = "tvm_ops", unload: bool = False) -> None:
        """With `unload`, the library is closed when this object dies."""
        self.library, self.symbol, self.form = library, symbol, next(forms)
        self._functions: dict[str, Any] = {}
        if unload:
            weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False  # type: ignore[attr-defined]

    def function(self, role: str, addresses: int) -> Any:
        """One that takes scratch, threads and that many addresses."""
        if role not in self._functions:
            self._functions[role] = _prototype(addresses)((f"{self.symbol}_{role}", self.library))
        return self._functions[role]

    def address(self, role: str) -> int | None:
        """None if it has no such function."""
        return ctypes.cast(getattr(self.library, f"{self.symbol}_{role}", 0), ctypes.c_void_p).value

    def at(self, extents: Sequence[int]) -> Kernel:
        given, found = (ctypes.c_int64 * len(extents))(*extents), (ctypes.c_int64 * 4)()
        getattr(self.library, f"{self.symbol}_measure")(given, found)
        return SizedCode(self, (found[0], found[1], found[2]), [given])


class SizedCode:
    def __init__(self, code: Code, sizes: tuple[int, int, int], arrays: list[Any]) -> None:
        self.sizes, self._code, self._arrays = sizes, code, arrays
        self._leading = [ctypes.addressof(array) for array in arrays]

    def pack(self, scratch: int, threads: int, weight: int, packed: int, /) -> int:
        status = self._code.function("pack", len(self._leading) + 2)(
            scratch, threads, *self._leading, weight, packed
        )
        return status and unless_interrupted(status)

    def run(self, scratch: int, threads: int, /, *addresses: int) -> int:
        function = self._code.function("run", len(self._leading) + len(addresses))
        status = function(scratch, threads, *self._leading, *addresses)
        return status and unless_interrupted(status)


def unless_interrupted(status: int) -> int:
    if status == launcher.INTERRUPTED:
        raise KeyboardInterrupt
    return status


def raise_if_out_of_range(status: int) -> None:
    if status == Status.INDEX_OUT_OF_RANGE:
        raise ValueError("indices are out of range: expected those that the forward pass returned")


def code_at(path: str | os.PathLike[str]) -> Code:
    launcher.load()
    return Code(loader.load(path), unload=True)


def cached_code(key: str, build: Callable[[], bytes]) -> Code:
    launcher.load()
    return Code(cache.library(key, build), unload=True)
