"""The on-disk cache. An entry is one file that ends in a digest, so a cut or altered one is a miss."""

import atexit
import contextlib
import ctypes
import errno
import functools
import hashlib
import os
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from tvm_ops.runtime import folders, loader
from tvm_ops.runtime.folders import cache_folder, write_atomically

DEFAULT_LIMIT_MB = 512
LAUNCHER = ".launcher"  # the suffix of an entry that every kernel needs, and so is never evicted
_SUFFIXES = (".so", ".o", ".symbol", ".plan", ".answer", ".objects", ".ubj", LAUNCHER)
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600  # after which a half-written file has no writer left
_SPARED_SHARE = 64  # of the limit. Trimming reads the whole folder, so it leaves room for many entries
_unwritable: dict[Path, str | None] = {}  # with the cause, until the user has been told it
_room: dict[Path, int] = {}  # what this process may write before it trims again
_making: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_making.clear)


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


def has_kernels() -> bool:
    with contextlib.suppress(OSError), os.scandir(folder()) as entries:
        return any(entry.name.endswith(".so") for entry in entries)
    return False


def read(key: str, suffix: str) -> tuple[Path, bytes] | None:
    """The entry's path and content, if it is there, whole and trusted."""
    usual = folder()
    for place in (usual, _spare_folder(usual)) if usual in _unwritable else (usual,):
        path = place / _name(key, suffix)
        with contextlib.suppress(OSError):
            owner = _owner(place)
            with open(path, "rb") as file:
                status, stored = os.fstat(file.fileno()), file.read()
            content = stored[:-_DIGEST_BYTES]
            is_trusted = status.st_uid in (owner, 0) and not status.st_mode & 0o022
            if is_trusted and stored[-_DIGEST_BYTES:] == _digest(key, content):
                with contextlib.suppress(OSError):
                    os.utime(path)  # the least recently used go first
                return path, content
    return None


def write(key: str, suffix: str, content: bytes) -> Path:
    """Where the cache cannot be written, uses a folder that ends with the process, and warns of any code."""
    place, name, stored = folder(), _name(key, suffix), content + _digest(key, content)
    if place not in _unwritable:
        try:
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _owner(place) != os.geteuid():
                raise PermissionError(errno.EACCES, "it belongs to another user")
            return _store(place / name, stored)
        except OSError as error:
            _unwritable[place] = error.strerror
    if suffix in (".so", ".o", LAUNCHER) and (cause := _unwritable[place]):
        _unwritable[place] = None
        warnings.warn(
            f"tvm-ops cannot write its kernel cache in {place} ({cause}), so kernels that it lacks will be "
            "compiled again in each process. TVM_OPS_HOME names another folder.",
            RuntimeWarning,
            stacklevel=2,
        )
    _spare_folder(place).mkdir(mode=0o700, exist_ok=True)
    return _store(_spare_folder(place) / name, stored)


def _store(path: Path, stored: bytes) -> Path:
    place, limit = path.parent, limit_bytes()
    _room[place] = _room.get(place, 0) - len(stored)
    if _room[place] < 0:
        _room[place] = limit // _SPARED_SHARE
        _trim(place, limit - _room[place] - len(stored))
    write_atomically(path, stored, mode=0o600)
    return path


@contextlib.contextmanager
def making(key: str) -> Iterator[None]:
    """Keeps this process's other threads from making the same entry. They then find it made."""
    with _making.setdefault(key, threading.Lock()):
        yield
        _making.pop(key, None)


def get(key: str, suffix: str, make: Callable[[], bytes]) -> bytes:
    """The entry's content, which is made if it must be."""
    with making(key + suffix):
        if found := read(key, suffix):
            return found[1]
        write(key, suffix, content := make())
        return content


def library(key: str, build: Callable[[], bytes], suffix: str = ".so") -> ctypes.CDLL:
    """Loads a shared library from the cache. The loader does not mind the digest at its end."""
    while True:
        with making(key + suffix):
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
    assert suffix in _SUFFIXES, "no other entry would be counted, evicted or cleared"
    return hashlib.sha256(key.encode()).hexdigest()[:40] + suffix


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _owner(place: Path) -> int:
    """The cache holds code that we run, so this raises PermissionError if others can write to it.

    Our own is closed to them. Another user's serves if it is read-only and TVM_OPS_HOME names it, or if it
    is root's and open to be read.
    """
    status = place.stat()
    if status.st_uid == os.geteuid():
        if status.st_mode & 0o022 and place.is_dir():
            place.chmod(status.st_mode & 0o700)
    elif status.st_mode & 0o222 and (status.st_uid or status.st_mode & 0o022 or not status.st_mode & 0o055):
        raise PermissionError(errno.EACCES, "it belongs to another user, and is not read-only")
    elif status.st_uid and not folders.named_home():  # as when sudo keeps HOME
        raise PermissionError(errno.EACCES, "it belongs to another user")
    elif status.st_uid and _could_be_planted(place):
        raise PermissionError(errno.EACCES, "another user put it in a folder that anyone can write to")
    return status.st_uid


def _could_be_planted(place: Path) -> bool:
    """As in /tmp, by someone who guessed the name. Its being read-only then proves nothing."""
    steps = {step for path in (place, place.resolve()) for step in (path, *path.parents)}
    return any(
        step.parent.stat().st_mode & 0o002 and step.lstat().st_uid not in (0, os.geteuid()) for step in steps
    )


@functools.cache
def _spare_folder(instead_of: Path) -> Path:
    place, owner = Path(tempfile.mkdtemp(prefix="tvm-ops-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(place, ignore_errors=True)

    return place


def _entries(place: Path) -> list[tuple[str, os.stat_result]]:
    return folders.files_in(place, lambda name: name.endswith((*_SUFFIXES, ".partial")))


def _trim(place: Path, room: int) -> None:
    entries = _entries(place)
    excess = sum(status.st_size for _, status in entries) - room
    for name, status in entries:
        abandoned = status.st_mtime < time.time() - _ABANDONED_SECONDS
        if abandoned if name.endswith(".partial") else excess > 0 and not name.endswith(LAUNCHER):
            (place / name).unlink(missing_ok=True)
            excess -= status.st_size
