"""A long-lived process that calls functions for us, so that their imports, crashes and hangs stay its own."""

import contextlib
import errno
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
from typing import Any

from tvm_ops.runtime import background, openmp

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
    def __init__(self, idle_seconds: float | None = None) -> None:
        """It ends with this process, or after that long with nothing to do."""
        # It would inherit this thread's affinity, which OpenMP may have narrowed to one place.
        program = (
            f"import os; os.sched_setaffinity(0, {openmp.cpus()}); "
            f"import {__name__} as process; process.serve({idle_seconds})"
        )
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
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
        assert self._popen.stdin and self._popen.stdout
        self._popen.stdin.write(request)
        self._popen.stdin.flush()
        replies, deadline = select.poll(), time.monotonic() + timeout
        replies.register(self._popen.stdout, select.POLLIN)
        while not replies.poll(_CHECK_EVERY_MS):
            background.check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"it had not finished after {timeout:.0f} s")
        return pickle.load(self._popen.stdout)

    def kill(self) -> None:
        """Safe while another thread is in `call`, which then raises ProcessEnded."""
        self._popen.kill()
        self._popen.wait()

    def stop(self) -> int:
        with contextlib.suppress(BrokenPipeError), self._popen:
            self._popen.kill()
        return self._popen.wait()


def serve(idle_seconds: float | None) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_end_with_input, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while select.select([sys.stdin], [], [], idle_seconds)[0]:
            pickle.dump(_reply(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
    os._exit(0)


def _end_with_input() -> None:
    """Even in the middle of a call."""
    closing = select.poll()
    closing.register(sys.stdin, select.POLLHUP)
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
