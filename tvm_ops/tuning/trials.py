"""The trials of one problem: building, timing, the budget, and the final that picks a winner."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tvm_ops.compiler.worker import in_parallel, worker_count
from tvm_ops.kernels.algorithm import PACKING_SHARE
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import building
from tvm_ops.tuning.runner import CandidateError, Runner
from tvm_ops.tuning.space import Space
from tvm_ops.tuning.stand import DNNL

_TRIAL_SECONDS = 0.08
_FINAL_SECONDS = 0.15  # for each finalist
_CLOSE = 1.08  # a runner-up within this of the best joins the final
_MARGIN = 1.02  # a challenger must win by this, so that noise does not replace a plan
_SLOWEST_RATE = 2e8  # flops or bytes a second, below which a candidate counts as hung
_LEAST_TIMEOUT = 60.0
_TRIES_WHEN_CROWDED, _PAUSE_SECONDS = 8, 0.5
WHEN_BUSY = "TVM_OPS_TUNE_WHEN_BUSY"


class _Crowded(Exception):
    """Other work spoiled a timing, again and again."""


class Timing(NamedTuple):
    seconds: float
    pack_seconds: float

    @property
    def cost(self) -> float:
        return self.seconds + PACKING_SHARE * self.pack_seconds


@dataclass(frozen=True)
class Budget:
    seconds: float
    trials: int | None
    compilers: int | None = None


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    dnnl: Timing | None
    dnnl_wins: bool


class Trials:
    def __init__(self, space: Space, incumbent: Plan, budget: Budget, runner: Runner, folder: Path) -> None:
        self.space, self.incumbent = space, incumbent
        self.tried: dict[Plan, Path] = {}
        self.timings: dict[Plan, Timing] = {}
        self.failures: dict[Plan, str] = {}
        self.too_busy = False
        self._runner, self._folder, self._compilers = runner, folder, budget.compilers
        self._most = budget.trials or math.inf
        self._deadline = time.monotonic() + budget.seconds

    def next_batch_size(self) -> int:
        if self.too_busy or (self.tried and time.monotonic() > self._deadline):
            return 0
        return int(min(max(2, worker_count(self._compilers)), self._most - len(self.tried)))

    def ranked(self) -> list[Plan]:
        return sorted(self.timings, key=lambda plan: self.timings[plan].cost)

    def build(self, plans: list[Plan]) -> list[Path | None]:
        """Returns only when all are built, so that nothing compiles while a candidate is timed."""
        for plan in plans:
            self.tried[plan] = self._folder / f"{self._folder.name}-{len(self.tried)}.so"
        jobs = [(self.space.problem, plan, self.space.machine, self.tried[plan]) for plan in plans]
        errors = in_parallel(building.build, jobs, progress=False, threads=self._compilers)
        self.failures |= {plan: error for plan, error in zip(plans, errors, strict=True) if error}
        return [None if plan in self.failures else self.tried[plan] for plan in plans]

    def measure(self, library: Path) -> Timing | None:
        plan = next(plan for plan, path in self.tried.items() if path == library)
        to_beat = min((timing.cost for timing in self.timings.values()), default=None)
        try:
            (self.timings[plan],) = self._time([str(library)], _TRIAL_SECONDS, 2, to_beat)
        except CandidateError as error:
            self.failures[plan] = str(error)
        except _Crowded:
            pass
        return self.timings.get(plan)

    def final(self, with_dnnl: bool) -> Verdict | None:
        """Times the best plans again beside the incumbent, and takes the fastest whose result is right."""
        problem = self.space.problem
        rival = (
            [DNNL]
            if with_dnnl and self._runner.ask("dnnl_accepts", 120, [], problem=problem.to_json())
            else []
        )
        while ranked := self.ranked():
            close = [
                plan for plan in ranked[:2] if self.timings[plan].cost < _CLOSE * self.timings[ranked[0]].cost
            ]
            finalists = [plan for plan in ranked if plan in close or plan == self.incumbent]
            kernels = [str(self.tried[plan]) for plan in finalists] + rival
            try:
                timings = self._time(kernels, _FINAL_SECONDS * len(kernels), 3, None)
            except _Crowded:
                break
            except CandidateError as error:
                if rival:
                    rival = []
                else:
                    self._disqualify(ranked[0], str(error))
                continue
            self.timings |= dict(zip(finalists, timings, strict=False))
            winner = min(finalists, key=self._cost_with_margin)
            if wrong := self._fault_of(winner):
                self._disqualify(winner, wrong)
                continue
            timing, theirs = self.timings[winner], timings[-1] if rival else None
            dnnl_wins = theirs is not None and _MARGIN * theirs.cost < timing.cost and not self._check([DNNL])
            return Verdict(winner, theirs, dnnl_wins)
        return None

    def _cost_with_margin(self, plan: Plan) -> float:
        return self.timings[plan].cost * (1.0 if plan == self.incumbent else _MARGIN)

    def _fault_of(self, plan: Plan) -> str | None:
        witnesses = [self.incumbent] if plan != self.incumbent and self.incumbent in self.timings else []
        return self._check([str(self.tried[each]) for each in (plan, *witnesses)])

    def _disqualify(self, plan: Plan, reason: str) -> None:
        del self.timings[plan]
        self.failures[plan] = reason

    def _check(self, kernels: list[str]) -> str | None:
        try:
            return self._ask("check", kernels)
        except CandidateError as error:
            return str(error)

    def _time(self, kernels: list[str], seconds: float, rounds: int, to_beat: float | None) -> list[Timing]:
        for tries in range(0 if self.too_busy else _TRIES_WHEN_CROWDED):
            time.sleep(_PAUSE_SECONDS if tries else 0)
            found = self._ask("measure", kernels, seconds=seconds, rounds=rounds, to_beat=to_beat)
            if not found["crowded"] or os.environ.get(WHEN_BUSY):
                return [Timing(*pair) for pair in found["seconds"]]
        self.too_busy = True
        raise _Crowded

    def _ask(self, question: str, kernels: list[str], **details: Any) -> Any:
        problem = self.space.problem
        timeout = _LEAST_TIMEOUT + len(kernels) * (problem.flops + problem.nbytes) / _SLOWEST_RATE
        details |= {"problem": problem.to_json(), "threads": self.space.threads}
        return self._runner.ask(question, timeout, kernels, **details)
