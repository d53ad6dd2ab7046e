"""An exported model, called through the C interface of model.template.h."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm_ops.export import reading
from tvm_ops.export.manifest import ModelManifest
from tvm_ops.models.model import Model, Row, Run, Shapes
from tvm_ops.runtime.kernel import unless_interrupted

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


class LinkedModel(Model):
    """One of the models of a loaded library."""

    def __init__(self, path: str | os.PathLike[str], manifest: ModelManifest, loaded: ctypes.CDLL) -> None:
        super().__init__(manifest.inputs, manifest.outputs)
        self.manifest, self._loaded = manifest, loaded
        if not self._text("isa"):
            raise RuntimeError(f"cannot run {os.fspath(path)}: {self._text('last_error')}")

    def _text(self, function: str) -> str:
        found = ctypes.CFUNCTYPE(ctypes.c_char_p)((f"{self.manifest.name}_{function}", self._loaded))()
        return (found or b"").decode(errors="replace")

    def _call(self, function: str, *arguments: Any) -> None:
        if status := unless_interrupted(
            getattr(self._loaded, f"{self.manifest.name}_{function}")(*arguments)
        ):
            raise _ERRORS[status](self._text("last_error"))

    def _sized(self, shapes: Shapes, threads: int) -> tuple[Sequence[tuple[int, ...]], int, Run]:
        given = (_Shape * len(shapes))(*(_Shape(len(shape), shape) for shape in shapes))
        found, nbytes = (_Shape * len(self.outputs))(), ctypes.c_size_t()
        self._call("measure", given, threads, found, ctypes.byref(nbytes))

        def run(inputs: list[int], outputs: list[int], workspace: int) -> Callable[[], Iterable[Row]]:
            arrays = ((ctypes.c_void_p * len(each))(*each) for each in (inputs, outputs))
            timed = (_Step * len(self.manifest.steps))()
            self._call("profile", given, *arrays, ctypes.c_void_p(workspace), nbytes, threads, timed)
            return functools.partial(_rows, self.manifest, timed)

        return [each.as_tuple() for each in found], nbytes.value, run


class LibraryModel(LinkedModel):
    def __init__(self, path: str | os.PathLike[str], expected: bytes | None = None) -> None:
        """`expected` is a digest that the library must have."""
        manifest, digest, loaded = reading.load(path, ModelManifest, expected)
        super().__init__(path, manifest, loaded)
        self._origin = os.path.abspath(path), digest

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the same file."""
        return LibraryModel, self._origin


def _rows(manifest: ModelManifest, timed: Iterable[_Step]) -> Iterator[Row]:
    for step, each in zip(manifest.steps, timed, strict=True):
        shape, kernel = each.shape.as_tuple(), each.kernel.decode()
        yield Row(step["name"], step["operation"], shape, kernel, each.seconds * 1e3)
