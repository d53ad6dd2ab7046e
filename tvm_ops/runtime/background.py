"""Threads that Ctrl-C can cancel. Only the main thread gets KeyboardInterrupt, so it must tell the rest.

A ThreadPoolExecutor cancels no work that has begun, and Python waits for its threads at exit.
"""

import atexit
import contextvars
import threading
import time
from collections.abc import Callable

_EXIT_SECONDS = 2.0


class Cancelled(Exception):
    """Nobody waits for this thread's result any more."""


class Thread(threading.Thread):
    """A daemon, which sees its starter's context variables."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(target=contextvars.copy_context().run, args=[work], daemon=True)
        self.starter, self.cancelled = threading.current_thread(), False


def is_current() -> bool:
    return isinstance(threading.current_thread(), Thread)


def check() -> None:
    """Raises Cancelled if this thread has been, or one that started it."""
    thread = threading.current_thread()
    while isinstance(thread, Thread):
        if thread.cancelled:
            raise Cancelled
        thread = thread.starter


@atexit.register
def _wait_for_cancelled() -> None:
    """Python ends a daemon wherever it stands, and that aborts the process if it is freeing a tensor."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if isinstance(thread, Thread) and thread.cancelled:
            thread.join(max(deadline - time.monotonic(), 0))
