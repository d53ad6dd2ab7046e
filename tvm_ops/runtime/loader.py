"""Loads shared libraries from memory, where no mount forbids running them and no `cp` can overwrite them."""

import ctypes
import os
from pathlib import Path
from typing import BinaryIO

from tvm_ops.machine.memory_file import memory_file


def load(path: str | os.PathLike[str]) -> ctypes.CDLL:
    """For a file of our own, which nothing writes in place."""
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        return load_bytes(Path(path).read_bytes())
    return ctypes.CDLL(os.fspath(path))


def load_bytes(content: bytes) -> ctypes.CDLL:
    with open(memory_file("tvm-ops"), "wb") as file:
        file.write(content)
        return load_open(file)


def load_open(file: BinaryIO) -> ctypes.CDLL:
    """The loader knows a library by its path, and a descriptor's number is used again. So each load spells
    the path in its own way, which needs no folder to write in."""
    file.flush()
    spelling = f"{int.from_bytes(os.urandom(8)):b}".replace("0", "/").replace("1", "./")
    return ctypes.CDLL(f"/proc/self/fd/{spelling}{file.fileno()}")
