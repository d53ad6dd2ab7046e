"""Where the user's files live, and how they are written."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO


def named_home() -> Path | None:
    home = os.environ.get("TVM_OPS_HOME")
    return Path(home).expanduser().absolute() if home else None


def data_folder() -> Path:
    """For what the user would miss: tuning records. It may not exist yet."""
    import platformdirs  # late, since a process that runs a bundle needs no folder

    return named_home() or platformdirs.user_data_path("tvm-ops")


def records_file() -> Path:
    return data_folder() / "records.jsonl"


def cache_folder() -> Path:
    import platformdirs

    home = named_home()
    return home / "kernels" if home else platformdirs.user_cache_path("tvm-ops") / "kernels"


def limit_bytes(variable: str, default_mb: int) -> int:
    """Of a cache, from an environment variable."""
    megabytes = os.environ.get(variable) or str(default_mb)
    if not megabytes.strip().isdecimal():
        raise ValueError(f"{variable} must be a whole number of megabytes, not {megabytes!r}")
    return int(megabytes) << 20


def files_in(place: Path, is_ours: Callable[[str], object]) -> list[tuple[str, os.stat_result]]:
    """A cache's, by name, oldest first. TVM_OPS_HOME may be a folder that holds others' files too."""
    found = []
    for entry in os.scandir(place) if place.is_dir() else ():
        if is_ours(entry.name):
            with contextlib.suppress(FileNotFoundError):
                found.append((entry.name, entry.stat()))
    return sorted(found, key=lambda each: each[1].st_mtime)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block ends well.

    tempfile's would ignore the umask, and the atomicwrites package is no longer kept.
    """
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial), partial):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()


def write_atomically(
    path: Path, data: bytes | bytearray, mode: int = 0o666, *, when_written: Callable[[], None] = lambda: None
) -> None:
    """Leaves the old file or the whole new one, however the process ends or `when_written` fails."""
    with replacing(path, mode) as file:
        file.write(data)
        file.close()  # which may be the first to find the disk full
        when_written()
