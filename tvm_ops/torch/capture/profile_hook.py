"""The profile function that ends all laziness before unknown code runs, or is returned to."""

import sys
from types import FrameType
from typing import Any

from torch import Tensor

from tvm_ops.torch.capture.known_code import (
    CodeSummary,
    has_known_globals,
    has_known_locals,
    is_known_function,
    plain_codes,
    summary_of,
)
from tvm_ops.torch.capture.pending import PendingState
from tvm_ops.torch.internals import INTERCEPTED_FUNCTIONS


class ProfileHook:
    """To learn whether it is active, clear `is_active` and call sys.getprofile.

    It is not under another profiler, at a debugger's prompt, or after an error has made Python drop it.
    """

    def __init__(self, pending: PendingState) -> None:
        self.is_active = False
        self._pending = pending
        self._global_verdicts: dict[tuple[int, int], tuple[bool, CodeSummary]] = {}  # the Code keeps its id
        self._unknown: set[FrameType] = set()
        self._calling: set[FrameType] = set()  # those inside an unknown C function, which may call back
        self._compiler: FrameType | None = None  # nothing is lazy until it returns

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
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
                        self._pending.materialize_all()
            elif event != "c_call":
                self._calling.discard(frame)
            elif function in INTERCEPTED_FUNCTIONS:  # the commonest case, at the least cost
                pass
            elif function is sys.getprofile:
                self.is_active = True
            elif not (is_known_function(function) or summary_of(frame).is_ours or self._only_wraps(function)):
                self._calling.add(frame)
                self._pending.materialize_all()
        except BaseException:  # such as an interrupt. The model may catch it, and we get no more events
            self._pending.materialize_all()
            raise

    def _enter(self, frame: FrameType) -> None:
        code = summary_of(frame)
        if code.is_compiler:
            self._compiler = frame
            self._pending.materialize_all()
        elif code.is_foreign:
            if not self._is_known(code, frame):
                self._unknown.add(frame)
                self._pending.materialize_all()
            # Before 3.13 Python now writes these back. Stale ones would undo another thread's store.
            _ = frame.f_locals

    def _is_known(self, code: CodeSummary, frame: FrameType) -> bool:
        key = id(code), id(frame.f_globals)
        if key not in self._global_verdicts:
            self._global_verdicts[key] = has_known_globals(code, frame), code
        return self._global_verdicts[key][0] and has_known_locals(code, frame)

    def _only_wraps(self, function: Any) -> bool:
        """As a subclass does to each result that PyTorch has computed."""
        owner = function.__self__
        return function.__name__ == "as_subclass" and isinstance(owner, Tensor) and owner not in self._pending
