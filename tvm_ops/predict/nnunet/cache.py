"""Converted folds, kept beside the kernels. Each is an ONNX file, and a record that holds its digest."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tvm_ops.runtime import folders
from tvm_ops.runtime.folders import cache_folder, write_atomically

DEFAULT_LIMIT_MB = 8192
_NAME = re.compile(r"\.?[0-9a-f]{64}\.(onnx|json)(\.\w+\.partial)?")


class Converted(NamedTuple):
    training: dict[str, Any]  # its trainer, its configuration and the axes that it may mirror
    path: Path


def folder() -> Path:
    return cache_folder().with_name("models")


def limit_bytes() -> int:
    return folders.limit_bytes("TVM_OPS_MODEL_CACHE_MB", DEFAULT_LIMIT_MB)


def size() -> tuple[int, int]:
    """Files and bytes."""
    found = _files()
    return len(found), sum(status.st_size for _, status in found)


def clear() -> None:
    for path, _ in _files():
        path.unlink(missing_ok=True)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(key: str) -> Converted | None:
    """If it is there and whole."""
    path = folder() / f"{key}.onnx"
    with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
        record = json.loads(path.with_suffix(".json").read_bytes())
        if record["digest"] == _digest(record["training"], digest_of(path)):
            with contextlib.suppress(OSError):
                path.touch()  # the least recently used go first
            return Converted(record["training"], path)
    return None


def write(place: Path, key: str, training: dict[str, Any], model: bytes) -> Converted:
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = place / f"{key}.onnx"
    record = {"training": training, "digest": _digest(training, hashlib.sha256(model).hexdigest())}
    write_atomically(path, model, mode=0o600)
    write_atomically(path.with_suffix(".json"), json.dumps(record).encode(), mode=0o600)
    return Converted(training, path)


def trim(in_use: Collection[str]) -> None:
    """To the limit, but for the entries with those keys."""
    excess = size()[1] - limit_bytes()
    for path, status in _files():
        if excess > 0 and path.suffix != ".json" and path.stem not in in_use:
            for each in (path, path.with_suffix(".json")):
                with contextlib.suppress(OSError):
                    each.unlink()
            excess -= status.st_size


def _digest(training: dict[str, Any], model_digest: str) -> str:
    return hashlib.sha256(json.dumps([training, model_digest]).encode()).hexdigest()


def _files() -> list[tuple[Path, os.stat_result]]:
    return [(folder() / name, status) for name, status in folders.files_in(folder(), _NAME.fullmatch)]
