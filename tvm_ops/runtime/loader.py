"""Loads shared libraries from memory, where no mount forbids running them and no `cp` can overwrite them."""

import ctypes
import os
from pathlib import Path
from typing import BinaryIO

from tvm_ops.machine import system


def load(path: str | os.PathLike[str]) -> ctypes.CDLL:
    """For a file of our own, which nothing writes in place."""
    if system.forbids_running(path):
        return load_bytes(Path(path).read_bytes())
    return ctypes.CDLL(os.fspath(path))


def load_bytes(content: bytes) -> ctypes.CDLL:
    with open(system.memory_file("tvm-ops"), "wb") as file:
        file.write(content)
        return load_open(file)


def load_open(file: BinaryIO) -> ctypes.CDLL:
    file.flush()
    return ctypes.CDLL(system.new_path_of(file))
