"""Runs a search's trials in this process, by the CPU time of one thread, which other work hardly disturbs."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import measurement_server
from tvm_ops.tuning.space import Space
from tvm_ops.tuning.trials import Limits, Trials


class OneThreadRunner:
    def ask(self, question: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        if question != "measure":
            return measurement_server.answer(question, kernels, details)
        alone: dict[str, Any] = details | {"threads": 1, "clock": time.thread_time}
        return measurement_server.measure(kernels, **alone) | {"crowded": False}

    def close(self) -> None:
        pass


@contextlib.contextmanager
def trials_on_one_thread(space: Space, incumbent: Plan, count: int) -> Iterator[Trials]:
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        yield Trials(space, incumbent, Limits(float("inf"), count, 2), OneThreadRunner(), Path(folder))
