"""The trials of one problem: building and timing them, and picking the winner."""

import contextlib
import math
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from tvm_ops.compiler.worker import worker_count
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import building
from tvm_ops.tuning.measurement_server import DNNL
from tvm_ops.tuning.measurer import MachineBusy, Measurer, Timing
from tvm_ops.tuning.runner import CandidateError, Runner
from tvm_ops.tuning.space import SearchSpace

_TRIAL_SECONDS, _TRIAL_ROUNDS = 0.08, 5
_FINAL_SECONDS, _FINAL_ROUNDS = 0.2, 9  # for each finalist
_CLOSE = 1.08  # a runner-up within this of the best is timed again
_MARGIN = 1.02  # a challenger must win by this, so that noise does not replace a plan


@dataclass(frozen=True)
class SearchOptions:
    """Of one problem's search."""

    seconds: float
    trials: int | None
    compilers: int | None = None
    cpu_time: bool = False  # time on one thread, by its CPU time


@dataclass(frozen=True)
class Winner:
    plan: Plan
    before: Timing | None
    dnnl: Timing | None
    dnnl_wins: bool


def _merged(earlier: dict[Plan, Timing], fresh: dict[Plan, Timing]) -> dict[Plan, Timing]:
    """Both, with the earlier timings brought to the machine's present speed."""
    ratios = [fresh[plan].cost / earlier[plan].cost for plan in fresh if plan in earlier]
    drift = statistics.geometric_mean(ratios or [1.0])
    return {plan: Timing(drift * run, drift * pack) for plan, (run, pack) in earlier.items()} | fresh


class Trials:
    def __init__(
        self, space: SearchSpace, incumbent: Plan, options: SearchOptions, runner: Runner, folder: Path
    ) -> None:
        self.space, self.incumbent = space, incumbent
        self.measurer = Measurer(runner, space.problem, space.threads, options.cpu_time)
        self.tried: dict[Plan, Path | str] = {}  # its library, or why there is none
        self.timings: dict[Plan, Timing] = {}
        self.failures: dict[Plan, str] = {}
        self._folder, self._compilers = folder, options.compilers
        self._most = options.trials or math.inf
        self._deadline = time.monotonic() + options.seconds

    def next_batch_size(self) -> int:
        if self.measurer.too_busy or (self.tried and time.monotonic() > self._deadline):
            return 0
        return int(min(max(2, worker_count(self._compilers)), max(0, self._most - len(self.tried))))

    def ranked(self) -> list[Plan]:
        return sorted(self.timings, key=lambda plan: self.timings[plan].cost)

    def run(self, plans: list[Plan]) -> None:
        """All are built first, so that nothing compiles while a candidate is timed."""
        kernels = [(self.space.problem, plan, self.space.machine) for plan in plans]
        built = dict(zip(plans, building.build_all(kernels, self._folder, self._compilers), strict=True))
        self.tried |= built
        self.failures |= {plan: error for plan, error in built.items() if isinstance(error, str)}
        with contextlib.suppress(MachineBusy):
            self._time([plan for plan in plans if plan not in self.failures])

    def _time(self, plans: list[Plan]) -> None:
        """In turns with the best so far, since a machine's speed drifts by more than good plans differ."""
        if not plans:
            return
        timed = [*self.ranked()[:1], *plans]
        try:
            found = self.measurer.time(
                [str(self.tried[plan]) for plan in timed], _TRIAL_SECONDS * len(timed), _TRIAL_ROUNDS
            )
        except CandidateError as error:
            if len(plans) == 1:
                self.failures[plans[0]] = str(error)
                return
            for plan in plans:
                self._time([plan])
        else:
            self.timings = _merged(self.timings, dict(zip(timed, found, strict=True)))

    def pick_winner(self, with_dnnl: bool, class_kernel: Path | None = None) -> Winner | None:
        """Times the best plans again beside the incumbent, and takes the fastest whose result is right.

        `class_kernel` is what calls run today, if that is not the incumbent's own kernel.
        """
        others = [DNNL] * (with_dnnl and self.measurer.has_dnnl()) + [str(class_kernel)] * bool(class_kernel)
        while ranked := self.ranked():
            close = [
                plan for plan in ranked[:2] if self.timings[plan].cost < _CLOSE * self.timings[ranked[0]].cost
            ]
            finalists = [plan for plan in ranked if plan in close or plan == self.incumbent]
            kernels = [str(self.tried[plan]) for plan in finalists] + others
            try:
                found = self.measurer.time(kernels, _FINAL_SECONDS * len(kernels), _FINAL_ROUNDS)
            except MachineBusy:
                break
            except CandidateError as error:
                if others:
                    others = []
                else:
                    self._reject(ranked[0], str(error))
                continue
            timed = dict(zip(kernels, found, strict=True))
            self.timings = _merged(self.timings, {plan: timed[str(self.tried[plan])] for plan in finalists})
            best = min(finalists, key=self._cost_with_margin)
            if wrong := self._check(best):
                self._reject(best, wrong)
                continue
            before, theirs = timed.get(str(class_kernel), self.timings.get(self.incumbent)), timed.get(DNNL)
            faster = theirs is not None and _MARGIN * theirs.cost < self.timings[best].cost
            return Winner(best, before, theirs, faster and not self.measurer.check([DNNL]))
        return None

    def _cost_with_margin(self, plan: Plan) -> float:
        return self.timings[plan].cost * (1.0 if plan == self.incumbent else _MARGIN)

    def _check(self, plan: Plan) -> str | None:
        baselines = [self.incumbent] if plan != self.incumbent and self.incumbent in self.timings else []
        return self.measurer.check([str(self.tried[each]) for each in (plan, *baselines)])

    def _reject(self, plan: Plan, reason: str) -> None:
        del self.timings[plan]
        self.failures[plan] = reason
