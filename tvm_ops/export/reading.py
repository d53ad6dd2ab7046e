"""Checks an exported library of any kind, and loads it."""

import ctypes
import mmap
import os
import shutil
from typing import Any, BinaryIO, TypeVar

from tvm_ops.export.manifest import Manifest
from tvm_ops.machine.system import LIBRARY_MAGIC, memory_file
from tvm_ops.runtime import launcher, loader, openmp

M = TypeVar("M", bound=Manifest)
FilePath = str | os.PathLike[str]

_libraries: dict[bytes, ctypes.CDLL] = {}  # by digest. None is ever unloaded


def is_library(path: FilePath) -> bool:
    with open(path, "rb") as file:
        return file.read(len(LIBRARY_MAGIC)) == LIBRARY_MAGIC


def holds(path: FilePath, kind: type[Manifest]) -> bool:
    with _opened(path, "library") as file, _mapped(file) as content:
        return content.find(kind.KIND.marker) >= 0


def read(path: FilePath, kind: type[M]) -> M:
    """Without running any of the file. Raises ValueError for any but a whole library of that kind."""
    with _opened(path, kind.KIND.noun) as file:
        return _checked(path, file, kind)[0]


def load(path: FilePath, kind: type[M], expected: bytes | None = None) -> tuple[M, bytes, ctypes.CDLL]:
    """Its manifest, its digest and a copy in memory. Writing over a mapped file would crash the process."""
    with _opened(path, kind.KIND.noun) as file, open(memory_file("tvm-ops library"), "w+b") as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        manifest, digest = _checked(path, copy, kind)
        if expected not in (None, digest):
            raise ValueError(f"{os.fspath(path)} is no longer the file that this model was loaded from")
        if digest not in _libraries:
            openmp.load()
            launcher.heed_interrupts(loaded := loader.load_open(copy))
            _libraries.setdefault(digest, loaded)
    return manifest, digest, _libraries[digest]


def _opened(path: FilePath, noun: str) -> BinaryIO:
    if not is_library(path):
        raise ValueError(f"{path} is not a tvm-ops {noun}: expected a 64-bit shared library")
    return open(path, "rb")


def _mapped(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def _checked(path: FilePath, file: BinaryIO, kind: type[M]) -> tuple[M, bytes]:
    with _mapped(file) as content:
        fields, digest = kind.KIND.fields(path, content), kind.KIND.digest_in(content)
    return parsed(path, fields, kind), digest


def parsed(path: FilePath, fields: dict[str, Any], kind: type[M]) -> M:
    try:
        return kind(fields)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} has a manifest that this release cannot read; upgrade tvm-ops: {error!r}"
        ) from None
