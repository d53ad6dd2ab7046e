"""Where the user's files live, and how they are written."""

import os
from collections.abc import Callable
from pathlib import Path


def _home() -> Path | None:
    home = os.environ.get("TVM_OPS_HOME")
    return Path(home).expanduser().absolute() if home else None


def data_folder() -> Path:
    """For what the user would miss: tuning records. It may not exist yet."""
    import platformdirs  # late, since a process that runs a bundle needs no folder

    return _home() or platformdirs.user_data_path("tvm-ops")


def records_file() -> Path:
    return data_folder() / "records.jsonl"


def cache_folder() -> Path:
    import platformdirs

    home = _home()
    return home / "kernels" if home else platformdirs.user_cache_path("tvm-ops") / "kernels"


def write_atomically(
    path: Path, data: bytes | bytearray, mode: int = 0o666, *, when_written: Callable[[], None] = lambda: None
) -> None:
    """Leaves the old file or the whole new one, however the process ends or `when_written` fails."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        when_written()
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial), partial):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
