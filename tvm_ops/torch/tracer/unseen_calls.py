"""What PyTorch's modes cannot see, and Python's profile and trace functions can."""

import contextlib
import queue
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from types import CodeType, FrameType
from typing import Any

from tvm_ops.torch.tracer.lines import current_line, is_library
from tvm_ops.torch.tracer.side_effects import UNTRACEABLE, RefusedError

Instruction = tuple[CodeType, int, str]  # of a function that names `type`, and its line
_WAITS = {
    each.__code__ for each in (threading.Thread.join, threading.Event.wait, queue.Queue.get, Future.result)
}


@contextlib.contextmanager
def refusing_unseen_calls(opened: bool) -> Iterator[None]:
    """Another thread's work, and an extension's reads of a size, which matter only if sizes are `opened`."""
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


@contextlib.contextmanager
def instructions_near_type() -> Iterator[list[Instruction]]:
    """Those that run in the block. They differ from a plain call's if `type` of a size steered any.

    An open size passes for an int everywhere else, but that call can leave no condition.
    """
    found: list[Instruction] = []

    def note(frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode":
            found.append((frame.f_code, frame.f_lasti, f"{frame.f_code.co_qualname}, line {frame.f_lineno}"))
        elif event == "call":
            if "type" not in frame.f_code.co_names or is_library(frame.f_globals.get("__name__", "")):
                return None
            frame.f_trace_opcodes = True
        return note

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame has asked before
    sys.settrace(note)
    try:
        yield found
    finally:
        sys.settrace(previous)
