"""Times and checks one problem's kernels on a runner, and takes no timing from a busy machine."""

import os
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm_ops.kernels.algorithm import PACKING_SHARE
from tvm_ops.problem.base import Problem
from tvm_ops.tuning.runner import CandidateError, Runner

_SLOWEST_RATE = 2e8  # flops or bytes a second, below which a candidate counts as hung
_LEAST_TIMEOUT = 60.0
_TRIES_WHEN_BUSY, _PAUSE_SECONDS = 8, 0.5
WHEN_BUSY = "TVM_OPS_TUNE_WHEN_BUSY"


class MachineBusy(Exception):
    """Other work spoiled a timing, again and again."""


class Timing(NamedTuple):
    seconds: float
    pack_seconds: float

    @property
    def cost(self) -> float:
        return self.seconds + PACKING_SHARE * self.pack_seconds


@dataclass
class Measurer:
    runner: Runner
    problem: Problem
    threads: int
    cpu_time: bool = False  # of one thread, in place of wall time
    too_busy: bool = False

    def time(self, kernels: list[str], seconds: float, rounds: int) -> list[Timing]:
        """Raises CandidateError or MachineBusy."""
        for tries in range(0 if self.too_busy else _TRIES_WHEN_BUSY):
            time.sleep(_PAUSE_SECONDS if tries else 0)
            found = self._call("measure", kernels, seconds=seconds, rounds=rounds, cpu_time=self.cpu_time)
            if not found["contended"] or os.environ.get(WHEN_BUSY):
                return [Timing(*pair) for pair in found["seconds"]]
        self.too_busy = True
        raise MachineBusy

    def check(self, kernels: list[str]) -> str | None:
        """What is wrong with the first kernel's result, or None. It must also agree with the others'."""
        try:
            return self._call("check", kernels)
        except CandidateError as error:
            return str(error)

    def has_dnnl(self) -> bool:
        return self.runner.call("dnnl_accepts", 120, [], problem=self.problem.to_json())

    def _call(self, function: str, kernels: list[str], **details: Any) -> Any:
        timeout = _LEAST_TIMEOUT + len(kernels) * (self.problem.flops + self.problem.nbytes) / _SLOWEST_RATE
        details |= {"problem": self.problem.to_json(), "threads": self.threads}
        return self.runner.call(function, timeout, kernels, **details)
