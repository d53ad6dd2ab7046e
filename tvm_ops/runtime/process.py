"""A long-lived process that calls functions for us, so that their imports, crashes and hangs stay its own.

Neither multiprocessing nor the pools built on it will do. They fork a process that has threads or import the
user's main script again, a daemonic process may not start them, and a crash or a timeout in one call costs
every call in the pool.
"""

import contextlib
import errno
import fcntl
import math
import os
import pickle
import pkgutil
import select
import subprocess
import sys
import threading
import time
import traceback
from typing import Any, BinaryIO

from tvm_ops.runtime import background, openmp, progress

_CHECK_EVERY_MS = 100


class ProcessEnded(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class CallFailed(Exception):
    """In place of an exception whose own type might import TVM on arrival."""

    def __init__(self, summary: str, details: str) -> None:
        super().__init__(summary, details)
        self.summary, self.details = summary, details


class Process:
    def __init__(self, idle_seconds: float | None = None, setup: str = "") -> None:
        """It ends with this process, or after that long with nothing to do. It begins at once with the call
        of `setup`, which only saves time: its errors are left for a later call to meet."""
        # The standard streams will not do: whatever runs as Python starts may print or read.
        (requests, self._requests), (self._replies, replies) = _pipe(), _pipe()
        ends = (requests.fileno(), replies.fileno())
        # It would inherit this thread's affinity, which OpenMP may have narrowed to one place.
        program = (
            f"import os; os.sched_setaffinity(0, {openmp.cpus()}); "
            f"import {__name__} as process; process.serve(*{ends}, {idle_seconds}, {setup!r})"
        )
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with requests, replies:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,  # which keeps Ctrl-C from it
                # NumPy's BLAS would start a thread for each of the machine's CPUs.
                env=os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
            )

    def call(self, function: str, *arguments: Any, timeout: float = math.inf) -> tuple[Any, Exception | None]:
        """The result of "module:function" and its error. If this raises, the process has been stopped."""
        try:
            return self._exchange(pickle.dumps((function, arguments)), timeout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise ProcessEnded(self.stop()) from None
        except BaseException:
            self.stop()
            raise

    def _exchange(self, request: bytes, timeout: float) -> tuple[Any, Exception | None]:
        self._requests.write(request)
        self._requests.flush()
        replies, deadline = select.poll(), time.monotonic() + timeout
        replies.register(self._replies, select.POLLIN)
        while not replies.poll(_CHECK_EVERY_MS):
            background.check()
            progress.refresh()
            if time.monotonic() > deadline:
                raise TimeoutError(f"it had not finished after {timeout:.0f} s")
        return pickle.load(self._replies)

    def kill(self) -> None:
        """Safe while another thread is in `call`, which then raises ProcessEnded."""
        self._popen.kill()
        self._popen.wait()

    def stop(self) -> int:
        self._popen.kill()
        self._replies.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        return self._popen.wait()


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    """Its ends to read and to write. Neither takes the number of a closed standard stream."""
    low = os.pipe()
    reading, writing = (fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in low)
    for end in low:
        os.close(end)
    return open(reading, "rb"), open(writing, "wb")


def serve(reading: int, writing: int, idle_seconds: float | None, setup: str) -> None:
    for end in (reading, writing):
        os.set_inheritable(end, False)
    with contextlib.suppress(OSError):
        os.dup2(2, 1)
    threading.Thread(target=_end_with_input, args=[reading], daemon=True).start()
    if setup:
        _reply(setup, ())
    waiting = select.poll()
    waiting.register(reading, select.POLLIN)
    with (
        contextlib.suppress(EOFError, BrokenPipeError),
        open(reading, "rb") as requests,
        open(writing, "wb") as replies,
    ):
        while waiting.poll(idle_seconds and idle_seconds * 1000):
            pickle.dump(_reply(*pickle.load(requests)), replies)
            replies.flush()
    os._exit(0)


def _end_with_input(reading: int) -> None:
    """Even in the middle of a call."""
    closing = select.poll()
    closing.register(reading, select.POLLHUP)
    closing.poll()
    os._exit(0)


def _reply(function: str, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return pkgutil.resolve_name(function)(*arguments), None
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return None, MemoryError(str(error) or "out of memory")
        if type(error) is OSError:
            return None, error
        lines = str(error).strip().splitlines() or [""]
        # A compiler gives its error first and notes after it; TVM gives a stack first.
        reason = next((line for line in lines if "error:" in line), lines[-1])
        return None, CallFailed(f"{type(error).__name__}: {reason[:500]}", traceback.format_exc())
