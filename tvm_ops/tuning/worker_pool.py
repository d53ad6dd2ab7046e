"""The measuring machines, each with a thread that takes the next piece of work."""

import functools
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tvm_ops.runtime import background
from tvm_ops.tuning.runner import Runner, RunnerLost

T = TypeVar("T")

_STOPPING_SECONDS = 2  # a long spell of planning is not waited for


class Crew:
    def __init__(self, runners: Sequence[Runner]) -> None:
        self.alive = len(runners)
        self._waiting: queue.SimpleQueue[Callable[[Runner], Any] | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._servers = {each: background.Thread(functools.partial(self._serve, each)) for each in runners}
        for server in self._servers.values():
            server.start()

    def share(self, pieces: Sequence[Callable[[Runner], T]]) -> Iterator[T]:
        """Their results, as they finish. The piece of a machine that is lost starts again on another."""
        for piece in pieces:
            self._waiting.put(piece)
        for _ in pieces:
            while isinstance(outcome := self._finished.get(), BaseException):
                self.alive -= 1
                if not isinstance(outcome, RunnerLost) or not self.alive:
                    raise outcome
            yield outcome

    def close(self) -> None:
        for runner, server in self._servers.items():
            server.called_off = True
            runner.close()
            self._waiting.put(None)
        for server in self._servers.values():
            server.join(_STOPPING_SECONDS)

    def _serve(self, runner: Runner) -> None:
        while piece := self._waiting.get():
            try:
                self._finished.put(piece(runner))
            except BaseException as error:
                if isinstance(error, RunnerLost):
                    self._waiting.put(piece)
                self._finished.put(error)
                return
