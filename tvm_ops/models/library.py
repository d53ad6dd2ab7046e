"""An exported model, called through the C interface of header.template.h."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from tvm_ops.models import manifest as manifests
from tvm_ops.models.model import Model, Row, Shapes, Sized
from tvm_ops.runtime import launcher, loader, openmp

_ERRORS = {1: ValueError, 2: RuntimeError, 3: MemoryError}
_libraries: dict[bytes, ctypes.CDLL] = {}  # by digest. None is ever unloaded
_mapped: set[tuple[int, int]] = set()  # their files


class _Shape(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int), ("sizes", ctypes.c_int64 * 8))

    def as_tuple(self) -> tuple[int, ...]:
        return tuple(self.sizes[: self.rank])


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "operation", "kernel")),
        ("shape", _Shape),
        ("seconds", ctypes.c_double),
    )


class LibraryModel(Model):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        with open(path, "rb") as file:
            self.manifest, digest = manifests.read(path, file)
            self._library = _libraries.get(digest) or _libraries.setdefault(digest, _load(file))
        super().__init__(self.manifest.inputs, self.manifest.outputs)
        if not self._text("isa"):
            raise RuntimeError(f"cannot run {os.fspath(path)}: {self._text('last_error')}")

    def _text(self, function: str) -> str:
        found = ctypes.CFUNCTYPE(ctypes.c_char_p)((f"{self.manifest.name}_{function}", self._library))()
        return (found or b"").decode(errors="replace")

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, f"{self.manifest.name}_{function}")(*arguments)
        if status == launcher.INTERRUPTED:
            raise KeyboardInterrupt
        if status:
            raise _ERRORS[status](self._text("last_error"))

    def _sized(self, shapes: Shapes, threads: int) -> Sized:
        return _Sized(self._call, self.manifest, shapes, threads)


class _Sized(Sized):
    def __init__(
        self, call: Callable[..., None], manifest: manifests.Manifest, shapes: Shapes, threads: int
    ) -> None:
        self._call, self._steps, self._threads = call, manifest.steps, threads
        self._shapes = (_Shape * len(shapes))(*(_Shape(len(shape), shape) for shape in shapes))
        found, nbytes = (_Shape * len(manifest.outputs))(), ctypes.c_size_t()
        call("measure", self._shapes, threads, found, ctypes.byref(nbytes))
        self.output_shapes, self.workspace_bytes = [each.as_tuple() for each in found], nbytes.value

    def run(self, inputs: list[int], outputs: list[int], workspace: int) -> Callable[[], Iterable[Row]]:
        arrays = ((ctypes.c_void_p * len(each))(*each) for each in (inputs, outputs))
        room = (ctypes.c_void_p(workspace), ctypes.c_size_t(self.workspace_bytes))
        timed = (_Step * len(self._steps))()
        self._call("profile", self._shapes, *arrays, *room, self._threads, timed)
        return functools.partial(self._rows, timed)

    def _rows(self, timed: Iterable[_Step]) -> Iterator[Row]:
        for step, each in zip(self._steps, timed, strict=True):
            shape, kernel = each.shape.as_tuple(), each.kernel.decode()
            yield Row(step["name"], step["operation"], shape, kernel, each.seconds * 1e3)


def _load(file: BinaryIO) -> ctypes.CDLL:
    """The file that was checked, whatever its path names by now. Processes then share its weights."""
    openmp.load()
    status = os.fstat(file.fileno())
    identity = (status.st_dev, status.st_ino)
    # The loader would mistake a file that has been overwritten for what it held before.
    if identity in _mapped or os.fstatvfs(file.fileno()).f_flag & os.ST_NOEXEC:
        library = loader.load_bytes(file.read())
    else:
        library = loader.load_open(file)
        _mapped.add(identity)
    launcher.heed_interrupts(library)
    return library
