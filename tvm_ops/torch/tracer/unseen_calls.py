"""Calls behind which PyTorch's modes see nothing: another thread's work, and an extension's own reads."""

import contextlib
import queue
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from tvm_ops.torch.tracer.lines import current_line, is_library
from tvm_ops.torch.tracer.side_effects import UNTRACEABLE, RefusedError

_WAITS = {
    each.__code__ for each in (threading.Thread.join, threading.Event.wait, queue.Queue.get, Future.result)
}


@contextlib.contextmanager
def refusing_unseen_calls(opened: bool) -> Iterator[None]:
    """An extension may read a tensor's size, which matters only if sizes are `opened`."""
    reasons = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code in _WAITS:
            reasons.append(f"at {current_line()}, it waits for another thread")
        elif event == "c_call" and opened:
            modules = function.__module__ or "builtins", frame.f_globals.get("__name__", "")
            if not any(map(is_library, modules)):
                reasons.append(f"at {current_line()}, it calls an extension")

    with contextlib.ExitStack() as stack:
        if not sys.getprofile():  # a profiler could not be put back
            stack.callback(sys.setprofile, None)
            sys.setprofile(note)
        yield
    if reasons:
        raise RefusedError(f"{reasons[0]}, {UNTRACEABLE}")
