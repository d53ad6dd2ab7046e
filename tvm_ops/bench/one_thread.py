"""Runs a search's trials in this process, by the CPU time of one thread, which other work hardly disturbs."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import stand
from tvm_ops.tuning.space import Space
from tvm_ops.tuning.timing import paired_race
from tvm_ops.tuning.trials import Limits, Trials


class OneThreadRunner:
    def ask(self, question: str, timeout: float, kernels: list[str], **details: Any) -> Any:
        if question != "measure":
            return stand.answer(question, kernels, details)
        mounted = [stand.Mounted(name, Problem.from_json(details["problem"]), 1) for name in kernels]
        runs = paired_race(
            [each.run for each in mounted], details["seconds"], details["rounds"], time.thread_time
        )
        packing = [each.pack for each in mounted if each.pack]
        packs = paired_race(packing, 0, 3, time.thread_time) if packing else [0.0] * len(runs)
        return {"seconds": list(zip(runs, packs, strict=True)), "crowded": False}

    def close(self) -> None:
        pass


@contextlib.contextmanager
def trials_on_one_thread(space: Space, incumbent: Plan, count: int) -> Iterator[Trials]:
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        yield Trials(space, incumbent, Limits(float("inf"), count, 2), OneThreadRunner(), Path(folder))
