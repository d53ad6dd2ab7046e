"""Asks a measuring machine to time and check one problem's kernels, and takes no timing from a busy one."""

import os
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm_ops.kernels.algorithm import PACKING_SHARE
from tvm_ops.problem.base import Problem
from tvm_ops.tuning.runner import CandidateError, Runner

_SLOWEST_RATE = 2e8  # flops or bytes a second, below which a candidate counts as hung
_LEAST_TIMEOUT = 60.0
_TRIES_WHEN_CROWDED, _PAUSE_SECONDS = 8, 0.5
WHEN_BUSY = "TVM_OPS_TUNE_WHEN_BUSY"


class Crowded(Exception):
    """Other work spoiled a timing, again and again."""


class Timing(NamedTuple):
    seconds: float
    pack_seconds: float

    @property
    def cost(self) -> float:
        return self.seconds + PACKING_SHARE * self.pack_seconds


@dataclass
class Examiner:
    runner: Runner
    problem: Problem
    threads: int
    too_busy: bool = False

    def time(self, kernels: list[str], seconds: float, rounds: int) -> list[Timing]:
        """Raises CandidateError or Crowded."""
        for tries in range(0 if self.too_busy else _TRIES_WHEN_CROWDED):
            time.sleep(_PAUSE_SECONDS if tries else 0)
            found = self._ask("measure", kernels, seconds=seconds, rounds=rounds)
            if not found["crowded"] or os.environ.get(WHEN_BUSY):
                return [Timing(*pair) for pair in found["seconds"]]
        self.too_busy = True
        raise Crowded

    def fault(self, kernels: list[str]) -> str | None:
        """Of the first kernel. The others are witnesses."""
        try:
            return self._ask("check", kernels)
        except CandidateError as error:
            return str(error)

    def has_dnnl(self) -> bool:
        return self.runner.ask("dnnl_accepts", 120, [], problem=self.problem.to_json())

    def _ask(self, question: str, kernels: list[str], **details: Any) -> Any:
        timeout = _LEAST_TIMEOUT + len(kernels) * (self.problem.flops + self.problem.nbytes) / _SLOWEST_RATE
        details |= {"problem": self.problem.to_json(), "threads": self.threads}
        return self.runner.ask(question, timeout, kernels, **details)
