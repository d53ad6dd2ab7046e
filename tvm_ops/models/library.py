"""An exported model, called through the C interface of model.template.h."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tvm_ops.export import reading
from tvm_ops.export.manifest import ModelManifest
from tvm_ops.models.model import Model, Row, Shapes, Sized
from tvm_ops.runtime import launcher

_ERRORS = {1: ValueError, 2: RuntimeError, 3: MemoryError}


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


class _Functions:
    """Those of one of a library's models."""

    def __init__(self, manifest: ModelManifest, loaded: ctypes.CDLL) -> None:
        self.manifest, self._loaded = manifest, loaded

    def text(self, function: str) -> str:
        found = ctypes.CFUNCTYPE(ctypes.c_char_p)((f"{self.manifest.name}_{function}", self._loaded))()
        return (found or b"").decode(errors="replace")

    def call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._loaded, f"{self.manifest.name}_{function}")(*arguments)
        if status == launcher.INTERRUPTED:
            raise KeyboardInterrupt
        if status:
            raise _ERRORS[status](self.text("last_error"))


class LinkedModel(Model):
    """One of the models of a loaded library."""

    def __init__(self, path: str | os.PathLike[str], manifest: ModelManifest, loaded: ctypes.CDLL) -> None:
        super().__init__(manifest.inputs, manifest.outputs)
        self.manifest, self._functions = manifest, _Functions(manifest, loaded)
        if not self._functions.text("isa"):
            raise RuntimeError(f"cannot run {os.fspath(path)}: {self._functions.text('last_error')}")

    def _sized(self, shapes: Shapes, threads: int) -> Sized:
        return _Sized(self._functions, shapes, threads)


class LibraryModel(LinkedModel):
    def __init__(self, path: str | os.PathLike[str], expected: bytes | None = None) -> None:
        """`expected` is a digest that the library must have."""
        manifest, digest, loaded = reading.load(path, ModelManifest, expected)
        super().__init__(path, manifest, loaded)
        self._origin = os.path.abspath(path), digest

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the same file."""
        return LibraryModel, self._origin


class _Sized(Sized):
    """Its model keeps it for the report, so a reference back would keep the workspaces of a dropped model."""

    def __init__(self, functions: _Functions, shapes: Shapes, threads: int) -> None:
        call, manifest = functions.call, functions.manifest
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
