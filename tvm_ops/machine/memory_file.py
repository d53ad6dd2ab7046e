"""A file that lives in memory only, for code that must run where no folder allows it."""

import ctypes
import os

# The C library's, since conda-forge's Pythons are built without os.memfd_create.
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    """Its descriptor. The name shows only in /proc."""
    descriptor: int = _memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        error = ctypes.get_errno()
        raise OSError(error, f"cannot create a file in memory: {os.strerror(error)}")
    return descriptor
