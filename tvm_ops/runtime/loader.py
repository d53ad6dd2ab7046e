"""Loads shared libraries even from a mount whose files may not be run."""

import ctypes
import os
import tempfile
from pathlib import Path
from typing import BinaryIO

from tvm_ops.machine.memory_file import memory_file


def load(path: str | os.PathLike[str]) -> ctypes.CDLL:
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        return load_bytes(Path(path).read_bytes())
    return ctypes.CDLL(os.fspath(path))


def load_bytes(content: bytes) -> ctypes.CDLL:
    with open(memory_file("tvm-ops"), "wb") as file:
        file.write(content)
        file.flush()
        return load_open(file)


def load_open(file: BinaryIO) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        # The loader knows a library by its path, and the descriptor's number will be used again.
        Path(folder, "library.so").symlink_to(f"/proc/self/fd/{file.fileno()}")
        return ctypes.CDLL(f"{folder}/library.so")
