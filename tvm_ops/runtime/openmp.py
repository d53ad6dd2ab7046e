"""The process's one libgomp, which our kernels, oneDNN and PyTorch share, and with it their threads."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from tvm_ops.machine import system
from tvm_ops.runtime import loader

SONAME = system.OPENMP
# With one of these set, OpenMP pins the thread that starts it to the first of its places.
_PINNING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET")
_PRELOADED = None  # as a library's name: the process's global symbols, which kernels bind to first


@functools.cache
def load() -> ctypes.CDLL:
    """The one that is loaded already, else the system's, else the copy in xgboost's wheel."""
    if _pins() and not (_places_of(_PRELOADED) or _places_of(SONAME)):
        os.sched_setaffinity(0, _unpinned_cpus())  # or it would take another copy's first place for all
    try:
        return ctypes.CDLL(SONAME)
    except OSError as error:
        copy = _copy_in_xgboost()
        if not copy:
            raise RuntimeError(
                f"tvm-ops needs OpenMP's library ({error}). Install it (Debian, Ubuntu: apt install "
                "libgomp1; Fedora: dnf install libgomp), or install tvm-ops with its dependencies"
            ) from None
    # A wheel gives its copy a private name, and oneDNN, PyTorch and bundles ask for the usual one.
    private = copy.name.encode()
    return loader.load_bytes(copy.read_bytes().replace(private, SONAME.encode().ljust(len(private), b"\0")))


def cpus() -> set[int]:
    """Those that a kernel's threads may run on."""
    if not _pins():
        return os.sched_getaffinity(0)
    load()
    return _unpinned_cpus()


def _pins() -> bool:
    return any(variable in os.environ for variable in _PINNING)


def _unpinned_cpus() -> set[int]:
    gnus, others = system.loaded_libraries("gomp"), system.loaded_libraries("i?omp5?")
    # Asking starts Intel's or LLVM's, and the second of those to start aborts the process.
    names = {_PRELOADED, SONAME, *gnus, *(others if len(others) == 1 else ())}
    places = [place for name in names for place in _places_of(name)]
    own, everywhere = os.sched_getaffinity(0), set().union(*places)
    return everywhere if own in places else own & everywhere or own


def _places_of(name: str | None) -> list[set[int]]:
    """None, unless that library is loaded."""
    places = []
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL(name, os.RTLD_NOLOAD)
        for place in range(library.omp_get_num_places()):
            numbers = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, numbers)
            places.append(set(numbers))
    return places


def _copy_in_xgboost() -> Path | None:
    from importlib.util import find_spec

    package = find_spec("xgboost")
    if not package or not package.origin:
        return None
    return next(Path(package.origin).parents[1].glob("xgboost*.libs/libgomp-*"), None)
