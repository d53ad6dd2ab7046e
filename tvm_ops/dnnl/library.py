"""Finds and loads oneDNN itself."""

import ctypes
import functools
import os

from tvm_ops.machine import system
from tvm_ops.runtime import openmp

VARIABLE = "TVM_OPS_DNNL_LIBRARY"
# Bits of dnnl_cpu_isa_t: AVX-VNNI and AVX-512 VNNI.
_VNNI = 0x8 | 0x40


class Unavailable(ValueError):
    """oneDNN is missing or unusable."""


@functools.cache
def path() -> str:
    if chosen := os.environ.get(VARIABLE):
        return chosen
    from importlib import metadata  # slow to import, and most programs never ask for oneDNN

    for wheel in metadata.distributions(name="onednn-cpu-gomp"):
        for file in wheel.files or ():
            if file.name == system.ONEDNN:
                return os.path.abspath(str(file.locate()))
    raise Unavailable(f"oneDNN is not installed: run `pip install 'tvm-ops[dnnl]'`, or set {VARIABLE}")


@functools.cache
def load() -> ctypes.CDLL:
    try:
        file = path()
        openmp.load()
        library = ctypes.CDLL(file)
        found = _version_of(library)
    except (OSError, AttributeError, RuntimeError) as error:
        raise Unavailable(f"cannot load oneDNN from {path()!r}: {error}") from None
    if not found.startswith("3."):
        raise Unavailable(f"{path()!r} is oneDNN {found}, expected 3.x")
    return library


def _version_of(library: ctypes.CDLL) -> str:
    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    return ".".join(map(str, library.dnnl_version().contents))


def version() -> str | None:
    """oneDNN's version, such as "3.2.0", or None where it is missing or unusable."""
    try:
        return _version_of(load())
    except Unavailable:
        return None


def uses_vnni() -> bool:
    """Asks oneDNN rather than the CPU, since ONEDNN_MAX_CPU_ISA can hold it back."""
    return bool(load().dnnl_get_effective_cpu_isa() & _VNNI)
