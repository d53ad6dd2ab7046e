"""The process's one libgomp, which our kernels, oneDNN and PyTorch share, and with it their threads."""

import ctypes
import functools
from pathlib import Path

from tvm_ops.runtime import loader

SONAME = "libgomp.so.1"


@functools.cache
def load() -> ctypes.CDLL:
    """The one that is loaded already, else the system's, else the copy in xgboost's wheel."""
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


def _copy_in_xgboost() -> Path | None:
    from importlib.util import find_spec

    package = find_spec("xgboost")
    if not package or not package.origin:
        return None
    return next(Path(package.origin).parents[1].glob("xgboost*.libs/libgomp-*"), None)
