"""The profile function that ends all laziness before unknown code runs, or is returned to."""

import sys
from types import FrameType
from typing import Any

from torch import Tensor

from tvm_ops.torch.capture.known_code import (
    Code,
    code_of,
    has_known_globals,
    has_known_locals,
    is_known_function,
    plain_codes,
)
from tvm_ops.torch.capture.pending import Backlog
from tvm_ops.torch.internals import HEARD_FUNCTIONS


class Watch:
    """To learn whether it is hearing, clear `hears` and call sys.getprofile.

    It is not under another profiler, at a debugger's prompt, or after an error has made Python drop it.
    """

    def __init__(self, backlog: Backlog) -> None:
        self.hears = False
        self._backlog = backlog
        self._global_verdicts: dict[tuple[int, int], tuple[bool, Code]] = {}  # the Code keeps its id
        self._unknown: set[FrameType] = set()
        self._calling: set[FrameType] = set()  # those inside an unknown C function, which may call back
        self._compiler: FrameType | None = None  # nothing is lazy until it returns

    def hear(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if self._compiler:
                if frame is self._compiler and event == "return":
                    self._compiler = None
            elif event == "call":
                if id(frame.f_code) not in plain_codes:
                    self._enter(frame)
            elif event == "return":
                if self._unknown or self._calling:
                    self._unknown.discard(frame)
                    if frame.f_back in self._unknown or frame.f_back in self._calling:
                        self._backlog.settle()
            elif event != "c_call":
                self._calling.discard(frame)
            elif function in HEARD_FUNCTIONS:  # the commonest case, at the least cost
                pass
            elif function is sys.getprofile:
                self.hears = True
            elif not (is_known_function(function) or code_of(frame).is_ours or self._only_wraps(function)):
                self._calling.add(frame)
                self._backlog.settle()
        except BaseException:  # such as an interrupt. The model may catch it, and we will hear no more
            self._backlog.settle()
            raise

    def _enter(self, frame: FrameType) -> None:
        code = code_of(frame)
        if code.is_compiler:
            self._compiler = frame
            self._backlog.settle()
        elif code.is_foreign:
            if not self._is_known(code, frame):
                self._unknown.add(frame)
                self._backlog.settle()
            # Before 3.13 Python now writes these back. Stale ones would undo another thread's store.
            _ = frame.f_locals

    def _is_known(self, code: Code, frame: FrameType) -> bool:
        key = id(code), id(frame.f_globals)
        if key not in self._global_verdicts:
            self._global_verdicts[key] = has_known_globals(code, frame), code
        return self._global_verdicts[key][0] and has_known_locals(code, frame)

    def _only_wraps(self, function: Any) -> bool:
        """As a subclass does to each result that PyTorch has computed."""
        owner = function.__self__
        return function.__name__ == "as_subclass" and isinstance(owner, Tensor) and owner not in self._backlog
