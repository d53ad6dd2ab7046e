"""Threads that Ctrl-C can cancel. Only the main thread gets KeyboardInterrupt, so it must tell the rest.

A ThreadPoolExecutor cancels no work that has begun, and Python waits for its threads at exit.
"""

import contextvars
import threading
from collections.abc import Callable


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
