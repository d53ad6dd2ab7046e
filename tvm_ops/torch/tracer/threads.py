"""PyTorch's modes belong to one thread, so what a model has another thread do goes unseen."""

import contextlib
import queue
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from tvm_ops.torch.tracer.effects import UNTRACEABLE, RefusedError
from tvm_ops.torch.tracer.lines import current_line

_WAITS = {
    each.__code__ for each in (threading.Thread.join, threading.Event.wait, queue.Queue.get, Future.result)
}


@contextlib.contextmanager
def refusing_threads() -> Iterator[None]:
    lines = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in _WAITS:
            lines.append(current_line())

    with contextlib.ExitStack() as stack:
        if not sys.getprofile():  # a profiler could not be put back
            stack.callback(sys.setprofile, None)
            sys.setprofile(note)
        yield
    if lines:
        raise RefusedError(f"at {lines[0]}, it waits for another thread, {UNTRACEABLE}")
