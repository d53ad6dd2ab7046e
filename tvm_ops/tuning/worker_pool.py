"""The measuring machines, each with a thread that takes the next job.

A `ThreadPoolExecutor` cannot retire the thread of a lost machine, and Python waits for its threads at exit.
"""

import functools
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tvm_ops.runtime import background
from tvm_ops.tuning.runner import Runner, RunnerLost

T = TypeVar("T")

_STOPPING_SECONDS = 2  # a thread that is planning is not waited for


class WorkerPool:
    def __init__(self, runners: Sequence[Runner]) -> None:
        self.alive = len(runners)
        self._waiting: queue.SimpleQueue[Callable[[Runner], Any] | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = {each: background.Thread(functools.partial(self._serve, each)) for each in runners}
        for thread in self._threads.values():
            thread.start()

    def map_unordered(self, jobs: Sequence[Callable[[Runner], T]]) -> Iterator[T]:
        """Their results, as they finish. The job of a machine that is lost starts again on another."""
        for job in jobs:
            self._waiting.put(job)
        for _ in jobs:
            while isinstance(outcome := self._finished.get(), BaseException):
                self.alive -= 1
                if not isinstance(outcome, RunnerLost) or not self.alive:
                    raise outcome
            yield outcome

    def close(self) -> None:
        for runner, thread in self._threads.items():
            thread.cancelled = True
            runner.close()
            self._waiting.put(None)
        for thread in self._threads.values():
            thread.join(_STOPPING_SECONDS)

    def _serve(self, runner: Runner) -> None:
        while job := self._waiting.get():
            try:
                self._finished.put(job(runner))
            except BaseException as error:
                if isinstance(error, RunnerLost):
                    self._waiting.put(job)
                self._finished.put(error)
                return
