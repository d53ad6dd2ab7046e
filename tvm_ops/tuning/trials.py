"""The trials of one problem: building and timing them, and the final that picks a winner."""

import contextlib
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from tvm_ops.compiler.worker import in_parallel, worker_count
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import building
from tvm_ops.tuning.measurement_server import DNNL
from tvm_ops.tuning.measurer import Crowded, Examiner, Timing
from tvm_ops.tuning.runner import CandidateError, Runner
from tvm_ops.tuning.space import Space

_TRIAL_SECONDS, _TRIAL_ROUNDS = 0.08, 5
_FINAL_SECONDS, _FINAL_ROUNDS = 0.2, 9  # for each finalist
_CLOSE = 1.08  # a runner-up within this of the best joins the final
_MARGIN = 1.02  # a challenger must win by this, so that noise does not replace a plan


@dataclass(frozen=True)
class Limits:
    """Of one problem's search."""

    seconds: float
    trials: int | None
    compilers: int | None = None


@dataclass(frozen=True)
class Verdict:
    plan: Plan
    before: Timing | None
    dnnl: Timing | None
    dnnl_wins: bool


def updated(earlier: dict[Plan, Timing], fresh: dict[Plan, Timing]) -> dict[Plan, Timing]:
    """Both, with the earlier timings brought to the machine's present speed."""
    ratios = [fresh[plan].cost / earlier[plan].cost for plan in fresh if plan in earlier]
    drift = statistics.geometric_mean(ratios or [1.0])
    return {plan: Timing(drift * run, drift * pack) for plan, (run, pack) in earlier.items()} | fresh


class Trials:
    def __init__(self, space: Space, incumbent: Plan, limits: Limits, runner: Runner, folder: Path) -> None:
        self.space, self.incumbent = space, incumbent
        self.examiner = Examiner(runner, space.problem, space.threads)
        self.tried: dict[Plan, Path] = {}
        self.timings: dict[Plan, Timing] = {}
        self.failures: dict[Plan, str] = {}
        self._folder, self._compilers = folder, limits.compilers
        self._most = limits.trials or math.inf
        self._deadline = time.monotonic() + limits.seconds

    def next_batch_size(self) -> int:
        if self.examiner.too_busy or (self.tried and time.monotonic() > self._deadline):
            return 0
        return int(min(max(2, worker_count(self._compilers)), self._most - len(self.tried)))

    def ranked(self) -> list[Plan]:
        return sorted(self.timings, key=lambda plan: self.timings[plan].cost)

    def run(self, plans: list[Plan]) -> None:
        """All are built first, so that nothing compiles while a candidate is timed."""
        for plan in plans:
            self.tried[plan] = self._folder / f"{self._folder.name}-{len(self.tried)}.so"
        jobs = [(self.space.problem, plan, self.space.machine, self.tried[plan]) for plan in plans]
        errors = in_parallel(building.build, jobs, progress=False, threads=self._compilers)
        self.failures |= {plan: error for plan, error in zip(plans, errors, strict=True) if error}
        with contextlib.suppress(Crowded):
            self._time([plan for plan in plans if plan not in self.failures])

    def _time(self, plans: list[Plan]) -> None:
        """In turns with the leader, since a machine's speed drifts by more than good plans differ."""
        if not plans:
            return
        raced = [*self.ranked()[:1], *plans]
        try:
            found = self.examiner.time(
                [str(self.tried[plan]) for plan in raced], _TRIAL_SECONDS * len(raced), _TRIAL_ROUNDS
            )
        except CandidateError as error:
            if len(plans) == 1:
                self.failures[plans[0]] = str(error)
                return
            for plan in plans:
                self._time([plan])
        else:
            self.timings = updated(self.timings, dict(zip(raced, found, strict=True)))

    def final(self, with_dnnl: bool, class_kernel: Path | None = None) -> Verdict | None:
        """Times the best plans again beside the incumbent, and takes the fastest whose result is right.

        `class_kernel` is what calls run today, if that is not the incumbent's own kernel.
        """
        others = [DNNL] * (with_dnnl and self.examiner.has_dnnl()) + [str(class_kernel)] * bool(class_kernel)
        while ranked := self.ranked():
            close = [
                plan for plan in ranked[:2] if self.timings[plan].cost < _CLOSE * self.timings[ranked[0]].cost
            ]
            finalists = [plan for plan in ranked if plan in close or plan == self.incumbent]
            kernels = [str(self.tried[plan]) for plan in finalists] + others
            try:
                found = self.examiner.time(kernels, _FINAL_SECONDS * len(kernels), _FINAL_ROUNDS)
            except Crowded:
                break
            except CandidateError as error:
                if others:
                    others = []
                else:
                    self._disqualify(ranked[0], str(error))
                continue
            timed = dict(zip(kernels, found, strict=True))
            self.timings = updated(self.timings, {plan: timed[str(self.tried[plan])] for plan in finalists})
            winner = min(finalists, key=self._cost_with_margin)
            if wrong := self._fault_of(winner):
                self._disqualify(winner, wrong)
                continue
            before, theirs = timed.get(str(class_kernel), self.timings.get(self.incumbent)), timed.get(DNNL)
            faster = theirs is not None and _MARGIN * theirs.cost < self.timings[winner].cost
            return Verdict(winner, before, theirs, faster and not self.examiner.fault([DNNL]))
        return None

    def _cost_with_margin(self, plan: Plan) -> float:
        return self.timings[plan].cost * (1.0 if plan == self.incumbent else _MARGIN)

    def _fault_of(self, plan: Plan) -> str | None:
        witnesses = [self.incumbent] if plan != self.incumbent and self.incumbent in self.timings else []
        return self.examiner.fault([str(self.tried[each]) for each in (plan, *witnesses)])

    def _disqualify(self, plan: Plan, reason: str) -> None:
        del self.timings[plan]
        self.failures[plan] = reason
