"""The long-lived process that runs candidates. If it crashes or hangs, the next question starts another."""

from typing import Any, Protocol

import tvm_ffi
from tvm.support.popen_pool import PopenWorker

from tvm_ops.tuning import stand

_CALLS_PER_PROCESS = 400  # loaded libraries pile up


class CandidateError(Exception):
    """A candidate crashed, hung or raised an error."""


@tvm_ffi.register_error  # so that it keeps its type on the way through MetaSchedule
class RunnerLost(ConnectionError):
    """The machine that was measuring has gone, through no known fault of a candidate."""


class Runner(Protocol):
    def ask(self, question: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        """Calls a function of stand.QUESTIONS on the measuring machine. Arguments and answers are JSON."""

    def close(self) -> None:
        """Safe while another thread is asking."""


class LocalRunner(PopenWorker):
    def __init__(self) -> None:
        super().__init__(maximum_uses=_CALLS_PER_PROCESS)
        self.closed = False

    def ask(self, question: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        if self.closed:
            raise RunnerLost("tuning has stopped")
        try:
            self.send(stand.QUESTIONS[question], [kernels], details, timeout)
            return self.recv()
        except TimeoutError:
            raise CandidateError(f"it had not finished after {timeout:.0f} s") from None
        except ChildProcessError:
            raise CandidateError("it crashed") from None
        except Exception as error:  # its text is the worker's whole traceback
            raise CandidateError(str(error).strip().rpartition("\n")[2]) from error

    def close(self) -> None:
        # PopenWorker.kill would wait for a pending answer before it ends the process.
        self.closed = True
        if process := self._proc:
            process.kill()
            process.wait()
