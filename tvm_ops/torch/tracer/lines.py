"""Where in a model's code the current call is."""

import linecache
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType

from torch import nn

from tvm_ops.torch.tracer import scripts

_LIBRARIES = (
    "torch",
    "numpy",
    "einops",
    "concurrent",
    "contextlib",
    "multiprocessing",
    "queue",
    "threading",
)


def is_library(module: str) -> bool:
    """Whether it is known to treat an open size as it does an int."""
    package = module.partition(".")[0]
    return package in (*_LIBRARIES, "tvm_ops") or package in sys.stdlib_module_names


def _frames() -> Iterator[FrameType]:
    """From the innermost, up to where the model was called."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "tvm_ops.torch.tracer.tracing":
        yield frame
        frame = frame.f_back


def current_line() -> str:
    """The model's own if it has one, or else PyTorch's."""
    found = None
    for frame in _frames():
        if line := scripts.line_at(frame):
            return line
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _LIBRARIES and not module.startswith("tvm_ops.torch."):
            found = frame
            break
        if not found and module.startswith("torch.nn.") and module != nn.Module.__module__:
            found = frame
    if not found:
        return "the model's result"
    file, number = found.f_code.co_filename, found.f_lineno
    return f"{Path(file).name}:{number} `{linecache.getline(file, number).strip():.100}`".removesuffix(" ``")


def current_module(paths: Mapping[int, str]) -> str:
    """The innermost one's attributes from the model, as in /down/0. `paths` go by the id of a module."""
    inside = ""
    for frame in _frames():
        inside = inside or scripts.module_at(frame)
        if frame.f_code is nn.Module._call_impl.__code__ and id(frame.f_locals["self"]) in paths:
            inside = f"{paths[id(frame.f_locals['self'])]}.{inside}"
            break
    return "".join(f"/{name}" for name in inside.split(".") if name)
