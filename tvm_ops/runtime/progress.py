"""Tells the user why a call is slow, once planning and compiling have taken two seconds.

Waits that follow each other count as one, since a training step meets its kernels a layer at a time. That is
why this is no tqdm bar, which has one loop and a total. A terminal's line is wiped whenever the user's own
code goes on.
"""

import contextlib
import contextvars
import os
import sys
import threading
import time
from collections.abc import Iterator

from tvm_ops.runtime import cache

PATIENCE_SECONDS = 2.0
_APART_SECONDS = 30.0  # a wait after so long a gap is another one
_WIPE = "\r\x1b[K"
_inside = contextvars.ContextVar("inside a wait", default=False)


class _Line:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiters = self.kernels = 0
        self.seconds, self.updated = 0.0, time.monotonic()
        self.shown, self.has_told_pipe = "", False

    def update(self, waiters: int = 0) -> None:
        """`waiters` begin to wait, or if negative stop."""
        with self.lock:
            now = time.monotonic()
            if self.waiters:
                self.seconds += now - self.updated
            elif not waiters:
                return
            elif now - self.updated > _APART_SECONDS:
                self.seconds, self.kernels = 0.0, 0
            self.updated, self.waiters = now, self.waiters + waiters
            # Standard error may be missing, closed or broken, none of which should fail the call.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                if self.seconds > PATIENCE_SECONDS:
                    self._show()

    def _show(self) -> None:
        if sys.stderr.isatty():
            text = f"tvm-ops: compiling kernels, which happens once: {self.kernels} in {self.seconds:.0f} s"
            if (text := text if self.waiters else "") != self.shown:
                self.shown = text
                sys.stderr.write(_WIPE + text)
        elif not self.has_told_pipe:
            self.has_told_pipe = True
            sys.stderr.write(
                f"tvm-ops: compiling kernels, which happens once. They are kept in {cache.folder()}\n"
            )
        sys.stderr.flush()


_line = _Line()
os.register_at_fork(after_in_child=_line.__init__)  # type: ignore[misc]


@contextlib.contextmanager
def waiting(shown: bool = True) -> Iterator[None]:
    """The outermost of these decides, also for the background threads that it starts."""
    waiters = int(shown and not _inside.get() and os.environ.get("TVM_OPS_PROGRESS") != "0")
    token = _inside.set(True)
    _line.update(waiters)
    try:
        yield
    finally:
        _inside.reset(token)
        _line.update(-waiters)


def refresh() -> None:
    """For any thread that waits, now and then."""
    _line.update()


def count_kernel() -> None:
    with _line.lock:
        _line.kernels += 1
