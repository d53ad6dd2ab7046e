"""Builds and loads the library that runs kernels on threads. launch.h describes it."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in Python code
import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

from tvm_ops.machine import cpu
from tvm_ops.machine.table import ISAS
from tvm_ops.runtime import cache, openmp

SONAME = "libtvm_ops_launcher.so"
FOLDER = Path(__file__).parent
_MACHINE = FOLDER.with_name("machine")
SOURCES = (
    *(FOLDER / name for name in ("launch.c", "interrupts.c", "executor.c")),
    _MACHINE / "cpu.c",
    _MACHINE / "system.c",
)
INTERRUPTED = -1
_PYTHON_API = (
    "PyGILState_Ensure", "PyGILState_Release", "PyObject_CallFunction", "Py_DecRef", "PyOS_InterruptOccurred"
)  # fmt: skip


@functools.cache
def load() -> ctypes.CDLL:
    """Call it before loading a kernel, which finds the launcher by its name among the loaded libraries."""
    openmp.load()
    headers = sorted([*FOLDER.glob("*.h"), *_MACHINE.glob("*.h")])
    key = repr([cpu.c_macros(ISAS), *(path.read_text() for path in (*SOURCES, *headers))])
    library = cache.library(key, lambda: cache.built_bytes(_build), cache.LAUNCHER)
    heed_interrupts(library)
    return library


def compiler_options(isas: Sequence[str] = ISAS) -> list[str]:
    """For SOURCES and the C that calls them, in a library with kernels for those instruction sets."""
    return [f"-I{FOLDER}", *(f"-D{name}={value}" for name, value in cpu.c_macros(isas).items())]


def _build(path: Path) -> None:
    from tvm_ops.runtime import toolchain

    # It stays loaded, since its fork handler does.
    linking = ["-soname", SONAME, "-z", "nodelete"]
    toolchain.build_library(SOURCES, path, compiler_options(), [openmp.SONAME], linking)


def heed_interrupts(library: ctypes.CDLL) -> None:
    """Makes Ctrl-C stop the kernels of the launcher in this library. An older bundle's cannot."""
    if hasattr(library, "tvm_ops_heed_python"):
        functions = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _PYTHON_API]
        fields = [*functions, id(_signal.getsignal), id(_signal.default_int_handler)]
        library.tvm_ops_heed_python((ctypes.c_void_p * len(fields))(*fields))
