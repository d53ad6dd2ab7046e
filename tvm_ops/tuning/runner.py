"""The long-lived process that runs candidates. If it crashes or hangs, the next call starts another."""

from typing import Any, Protocol

from tvm_ops.runtime.process import CallFailed, Process, ProcessEnded
from tvm_ops.tuning import measurement_server


class CandidateError(Exception):
    """A candidate crashed, hung or raised an error."""


class RunnerLost(ConnectionError):
    """The machine that was measuring has gone, through no known fault of a candidate."""


class Runner(Protocol):
    def call(self, function: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        """Calls one of measurement_server.FUNCTIONS there. Arguments and results are JSON."""

    def close(self) -> None:
        """Safe while another thread is in `call`."""


class LocalRunner:
    def __init__(self) -> None:
        self._process: Process | None = None
        self._closed = False

    def call(self, function: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        if self._closed:
            raise RunnerLost("tuning has stopped")
        process = self._process = self._process or Process()
        try:
            result, error = process.call(
                f"{measurement_server.__name__}:serve", function, kernels, details, timeout=timeout
            )
        except (TimeoutError, ProcessEnded) as ending:
            self._process = None
            raise CandidateError("it crashed" if isinstance(ending, ProcessEnded) else str(ending)) from None
        if error:
            raise CandidateError(error.summary if isinstance(error, CallFailed) else str(error))
        return result

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
