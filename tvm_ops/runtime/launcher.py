"""Builds and loads the library that runs kernels on threads. launch.h describes it."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in Python code
import ctypes
import functools
from pathlib import Path

from tvm_ops.runtime import cache, openmp

SONAME = "libtvm_ops_launcher.so"
FOLDER = Path(__file__).parent
SOURCES = tuple(FOLDER / name for name in ("launch.c", "forks.c", "interrupts.c"))
INTERRUPTED = -1
_PYTHON_API = (
    "PyGILState_Ensure", "PyGILState_Release", "PyObject_CallFunction", "Py_DecRef", "PyOS_InterruptOccurred"
)  # fmt: skip


@functools.cache
def load() -> ctypes.CDLL:
    """Call it before loading a kernel, which finds the launcher by its name among the loaded libraries."""
    openmp.load()
    key = "".join(path.read_text() for path in (*SOURCES, FOLDER / "launch.h"))
    library = cache.library(key, lambda: cache.built_bytes(_build), cache.LAUNCHER)
    heed_interrupts(library)
    return library


def _build(path: Path) -> None:
    from tvm_ops.runtime import toolchain

    # It stays loaded, since its fork handler does.
    toolchain.build_library(
        SOURCES, path, needs=[openmp.SONAME], linking=["-soname", SONAME, "-z", "nodelete"]
    )


def heed_interrupts(library: ctypes.CDLL) -> None:
    """Makes Ctrl-C stop the kernels of the launcher in this library. An older bundle's cannot."""
    if hasattr(library, "tvm_ops_heed_python"):
        functions = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _PYTHON_API]
        fields = [*functions, id(_signal.getsignal), id(_signal.default_int_handler)]
        library.tvm_ops_heed_python((ctypes.c_void_p * len(fields))(*fields))
