"""The on-disk cache. An entry is one file that ends in a digest, so a cut or altered one is a miss."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from tvm_ops.runtime import folders, loader
from tvm_ops.runtime.folders import cache_folder, write_atomically

DEFAULT_LIMIT_MB = 512
LAUNCHER = ".launcher"  # the suffix of an entry that every kernel needs, and so is never evicted
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600  # after which a half-written file has no writer left
_unwritable: set[Path] = set()


def folder() -> Path:
    return cache_folder()


def limit_bytes() -> int:
    return folders.limit_bytes("TVM_OPS_CACHE_MB", DEFAULT_LIMIT_MB)


def size() -> tuple[int, int]:
    """Files and bytes."""
    entries = _entries(folder())
    return len(entries), sum(status.st_size for _, status in entries)


def clear() -> None:
    for name, _ in _entries(folder()):
        (folder() / name).unlink(missing_ok=True)


def read(key: str, suffix: str) -> tuple[Path, bytes] | None:
    """The entry's path and content, if it is there and whole."""
    usual = folder()
    for place in (usual, _spare_folder(usual)) if usual in _unwritable else (usual,):
        path = place / _name(key, suffix)
        with contextlib.suppress(OSError):
            _make_private(place)
            stored = path.read_bytes()
            content = stored[:-_DIGEST_BYTES]
            if stored[-_DIGEST_BYTES:] == _digest(key, content):
                with contextlib.suppress(OSError):
                    path.touch()  # the least recently used go first
                return path, content
    return None


def write(key: str, suffix: str, content: bytes) -> Path:
    """Where the cache cannot be written, warns once and uses a folder that ends with the process."""
    place, stored = folder(), content + _digest(key, content)
    if place not in _unwritable:
        try:
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            _make_private(place)
            _trim(place, limit_bytes() - len(stored))
            write_atomically(place / _name(key, suffix), stored, mode=0o600)
            return place / _name(key, suffix)
        except OSError as error:
            _unwritable.add(place)
            warnings.warn(
                f"tvm-ops cannot write its kernel cache in {place} ({error.strerror}), so kernels will be "
                "compiled again in each process. TVM_OPS_HOME names another folder.",
                RuntimeWarning,
                stacklevel=2,
            )
    path = _spare_folder(place) / _name(key, suffix)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    _trim(path.parent, limit_bytes() - len(stored))
    write_atomically(path, stored, mode=0o600)
    return path


def library(key: str, build: Callable[[], bytes], suffix: str = ".so") -> ctypes.CDLL:
    """Loads a shared library from the cache. The loader does not mind the digest at its end."""
    while True:
        found = read(key, suffix)
        path = found[0] if found else write(key, suffix, build())
        try:
            return loader.load(path)
        except OSError as error:
            if path.exists():  # else another process has just evicted it
                raise OSError(
                    f"cannot load a kernel from the cache in {path.parent} ({error}). TVM_OPS_HOME names "
                    "another folder"
                ) from None


def built_bytes(build: Callable[[Path], None]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as scratch:
        path = Path(scratch) / "library.so"
        build(path)
        return path.read_bytes()


def cached_library(key: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """`library`, for a builder that writes a file. `key` must cover all that the library depends on."""
    return library(key, lambda: built_bytes(build))


def _name(key: str, suffix: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:40] + suffix


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _make_private(place: Path) -> None:
    """The cache holds code that we run, so nobody else may write to it."""
    status = place.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(13, "it belongs to another user")
    if status.st_mode & 0o077 and place.is_dir():
        place.chmod(status.st_mode & 0o700)


@functools.cache
def _spare_folder(instead_of: Path) -> Path:
    place, owner = Path(tempfile.mkdtemp(prefix="tvm-ops-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(place, ignore_errors=True)

    return place


def _entries(place: Path) -> list[tuple[str, os.stat_result]]:
    suffixes = (".so", ".plan", ".answer", ".objects", ".partial", LAUNCHER)
    return folders.files_in(place, lambda name: name.endswith(suffixes))


def _trim(place: Path, room: int) -> None:
    entries = _entries(place)
    excess = sum(status.st_size for _, status in entries) - room
    for name, status in entries:
        abandoned = status.st_mtime < time.time() - _ABANDONED_SECONDS
        if abandoned if name.endswith(".partial") else excess > 0 and not name.endswith(LAUNCHER):
            (place / name).unlink(missing_ok=True)
            excess -= status.st_size
