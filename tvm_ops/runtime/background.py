"""Threads that Ctrl-C can call off. Only the main thread gets KeyboardInterrupt, so it must tell the rest."""

import threading
from collections.abc import Callable


class CalledOff(Exception):
    """Nobody waits for this thread's result any more."""


class Thread(threading.Thread):
    """A daemon, so that Python does not wait at exit for work that never checks."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(target=work, daemon=True)
        self.starter, self.called_off = threading.current_thread(), False


def check() -> None:
    """Raises CalledOff if this thread has been, or one that started it."""
    thread = threading.current_thread()
    while isinstance(thread, Thread):
        if thread.called_off:
            raise CalledOff
        thread = thread.starter
