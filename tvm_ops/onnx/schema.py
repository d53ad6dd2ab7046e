"""The `onnx` package's protobuf messages."""

import functools
import importlib.util
from pathlib import Path
from typing import Any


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
