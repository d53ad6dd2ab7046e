"""An open size passes for an int everywhere but in `type(size)`, which can leave no condition."""

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from tvm_ops.torch.tracer.lines import is_library

# An instruction of a function that names `type`, and its line.
Instruction = tuple[CodeType, int, str]


@contextlib.contextmanager
def instructions_near_type() -> Iterator[list[Instruction]]:
    """Those that run in the block. They differ from a plain call's if `type` of a size steered any."""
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
