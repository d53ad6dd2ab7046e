"""oneDNN behind the interface of our compiled kernels."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from tvm_ops.dnnl import library
from tvm_ops.dnnl.descriptor import descriptor_of
from tvm_ops.dnnl.support_check import objection
from tvm_ops.problem.base import Problem
from tvm_ops.runtime import cache, launcher, toolchain

_BINDING = Path(__file__).with_name("binding.c")
NON_FINITE = "an input holds NaN, an infinity or the largest float, which oneDNN treats differently here"
_FLAGS = ("-O3",)
_OUT_OF_MEMORY = -1
_opening = threading.Lock()
os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
)


class _Header(ctypes.Structure):
    """The first fields of binding.c's Kernel."""

    _fields_ = (("packed", ctypes.c_int64), ("scratch", ctypes.c_int64), ("implementation", ctypes.c_char_p))


def binding_source() -> str:
    """The binding as one text, with its header in place."""
    return _BINDING.read_text().replace('#include "onednn.h"', _BINDING.with_name("onednn.h").read_text())


@functools.cache
def _binding() -> ctypes.CDLL:
    onednn = library.load()
    launcher.load()  # first, since it makes OpenMP usable in a forked child
    build = functools.partial(toolchain.build_library, [_BINDING], compiling=_FLAGS)
    binding = cache.cached_library(binding_source() + " ".join(_FLAGS), build)
    binding.binding_open.restype = ctypes.c_char_p
    binding.binding_pack.argtypes = [ctypes.c_void_p] * 4
    binding.binding_run.argtypes = binding.binding_run_primitive.argtypes = [ctypes.c_void_p] * 3
    with _opening:
        lacking = binding.binding_open(ctypes.c_void_p(onednn._handle))
    if lacking:
        raise library.Unavailable(f"the oneDNN at {library.path()!r} lacks {lacking.decode()}")
    return binding


def _create(problem: Problem, threads: int, result: object, reordered: bool = True) -> None:
    descriptor = descriptor_of(problem, reordered=reordered)
    status = _binding().binding_create(ctypes.byref(descriptor), threads, result)
    if status and status != _OUT_OF_MEMORY:
        types = ", ".join(f"{each.dtype} {each.name}" for each in (*problem.inputs, *problem.outputs))
        raise ValueError(f"oneDNN {library.version()} has no such primitive on this CPU for {types}")
    _checked(status)


@functools.lru_cache(maxsize=4096)
def declines(problem: Problem) -> str | None:
    """Why oneDNN cannot give our result for this problem, or None if it can."""
    try:
        library.load()
        if reason := objection(problem):
            return reason
        _create(problem, 0, None)
    except (ValueError, RuntimeError) as error:  # the latter where the binding cannot be compiled
        return str(error)
    return None


class Kernel:
    """A primitive and its reorders, freed with this object. Any number of threads may call it at once.

    oneDNN fixes the thread count, and with it the packed weight's format, when the primitive is made.
    `pack` and `run` take addresses, and return 1 for the inputs that NON_FINITE describes.
    """

    def __init__(self, problem: Problem, threads: int, reordered: bool = True) -> None:
        self._handle = ctypes.POINTER(_Header)()
        _create(problem, threads, ctypes.byref(self._handle), reordered)
        self._binding, self._threads = _binding(), threads
        # At exit another thread may still be running it.
        weakref.finalize(self, self._binding.binding_destroy, self._handle).atexit = False
        self._addresses = ctypes.c_void_p * (len(problem.inputs) + len(problem.outputs))
        self._weight = next((at for at, each in enumerate(problem.inputs) if each.name == "weight"), None)
        header = self._handle.contents
        self.sizes: tuple[int, int, int] = (header.packed, header.scratch, 0)
        self.implementation: str = header.implementation.decode()

    def pack(self, scratch: int, threads: int, weight: int, packed: int) -> int:
        return self._call(self._binding.binding_pack, scratch, weight, packed)

    def run(self, scratch: int, threads: int, *operands: int, primitive_only: bool = False) -> int:
        if self._weight is not None:  # it reads only the packed one
            operands = (*operands[: self._weight], operands[-1], *operands[self._weight + 1 : -1])
        function = self._binding.binding_run_primitive if primitive_only else self._binding.binding_run
        return self._call(function, scratch, self._addresses(*operands))

    def _call(self, function: Callable[..., int], *arguments: object) -> int:
        team = launcher.load()
        try:
            team.tvm_ops_enter_team(self._threads)
            return _checked(function(self._handle, *arguments))
        finally:
            team.tvm_ops_leave_team(self._threads)


def _checked(status: int) -> int:
    if status == _OUT_OF_MEMORY:
        raise MemoryError("oneDNN ran out of memory")
    if status < 0:
        raise RuntimeError(f"oneDNN failed with status {-status}")
    return status
