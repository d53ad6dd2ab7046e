"""Parses a model's file into the `onnx` package's protobuf messages, around its large weights.

Protobuf cannot skip a field, and would copy each weight twice. For 63 MB of them that takes 0.10 s against
0.02 s here, and twice their memory.
"""

import functools
import importlib.util
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_MOST_FILE_BYTES = 2**31  # protobuf's limit
_LARGE_BYTES = 64 << 10
_MOST_FIELDS = 100_000  # that are looked at in one message. Protobuf takes the rest
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types


@functools.cache
def messages() -> Any:
    """That one module by itself, since the rest of the package takes many times as long to import."""
    package = importlib.util.find_spec("onnx")
    if not package or not package.origin:
        raise ImportError("reading an ONNX file needs the onnx package: pip install 'tvm-ops[onnx]'")
    spec: Any = importlib.util.spec_from_file_location(
        "onnx.onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py")
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def parsed(path: Path) -> tuple[Any, dict[int, np.ndarray]]:
    """The ModelProto, and the raw_data that was left out of it, by the initializer's number."""
    model, status = messages().ModelProto(), os.stat(path)
    from google.protobuf.message import DecodeError

    if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size < _MOST_FILE_BYTES:
        raise ValueError("an ONNX model is a file of more than 0 bytes and less than 2 GiB")
    raw: dict[int, np.ndarray] = {}
    with path.open("rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ))
        try:
            for graph in _merged_around(model, "graph", content, range(len(content))):
                for stored in _merged_around(model.graph, "initializer", content, graph):
                    tensor = model.graph.initializer.add()
                    for data in _merged_around(tensor, "raw_data", content, stored):
                        tensor.ClearField("raw_data")
                        raw[len(model.graph.initializer) - 1] = _read(file, data)
        except DecodeError:
            raise ValueError("it is cut short, damaged or no ONNX model") from None
    return model, raw


def _read(file: BinaryIO, span: range) -> np.ndarray:
    file.seek(span.start)
    return np.fromfile(file, np.uint8, len(span))


def _merged_around(message: Any, field: str, content: memoryview, span: range) -> Iterator[range]:
    """Merges those bytes into the message, except for each large value of one field, whose place it gives."""
    wanted, merged = message.DESCRIPTOR.fields_by_name[field].number, span.start
    for number, start, value in _large_fields(content, span):
        if number == wanted:
            message.MergeFromString(content[merged:start])
            yield value
            merged = value.stop
    message.MergeFromString(content[merged : span.stop])


def _large_fields(content: memoryview, span: range) -> Iterator[tuple[int, int, range]]:
    """Each one's number, start and value. It stops at anything odd, which is for protobuf to judge."""
    at = span.start
    for _ in range(_MOST_FIELDS):
        if span.stop - at < _LARGE_BYTES:
            return
        start, (tag, at) = at, _varint(content, at)
        if (kind := tag & 7) in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
        elif kind in (_VARINT, _SIZED):
            size, at = _varint(content, at)
            at += size * (kind == _SIZED)
            if kind == _SIZED and size >= _LARGE_BYTES and at <= span.stop:
                yield tag >> 3, start, range(at - size, at)
        else:
            return


def _varint(content: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count, byte in enumerate(content[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return value, len(content)
