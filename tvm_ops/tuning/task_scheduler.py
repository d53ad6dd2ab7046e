"""Shares jobs among the measuring machines. Each job stays on one, so that its times compare."""

import contextlib
import dataclasses
import functools
import math
import tempfile
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tvm_ops.compiler.worker import worker_count
from tvm_ops.dispatch.choice import choose_for_class
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.planning import planner, records
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.records import Record
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import building
from tvm_ops.tuning.budget_scheduler import PassProfile, divide_budget, headroom_of
from tvm_ops.tuning.jobs import Job
from tvm_ops.tuning.learning import ResidualModel, pretrained
from tvm_ops.tuning.measurer import MachineBusy, Measurer
from tvm_ops.tuning.report import TuneResult
from tvm_ops.tuning.runner import CandidateError, LocalRunner, Runner
from tvm_ops.tuning.search import search
from tvm_ops.tuning.space import SearchSpace
from tvm_ops.tuning.trials import SearchOptions, Trials
from tvm_ops.tuning.worker_pool import WorkerPool

_PROFILE_SECONDS = 0.04  # of timing, for each pass
_PROFILE_SHARE = 0.5  # of the budget, at most
# Planning and picking a winner take about a second. Making and checking arrays grows as profiling does.
_LEAST_OVERHEAD, _OVERHEAD_PER_PROFILE = 1.0, 3.0


@dataclass(frozen=True)
class _Outcome:
    result: TuneResult
    record: Record | None = None
    timed: tuple[Record, ...] = ()


class _Current(NamedTuple):
    """What a job's calls run today, on one measuring machine."""

    machine: Machine
    compiled_for: Problem  # the job's problem, or its class
    record: Record  # with today's plan, and a time only if it is stored
    done: bool

    @property
    def kernel(self) -> tuple[Problem, Plan, Machine]:
        return self.compiled_for, self.record.plan, self.machine


@dataclass
class TaskScheduler:
    options: SearchOptions
    budget: float | None  # seconds for all jobs
    threads: int | None
    with_dnnl: bool
    again: bool
    records_file: Path
    trial_log: Path | None
    tracker: str | None
    key: str | None

    def run(self, jobs: list[Job]) -> Generator[TuneResult, None, None]:
        """Only this thread stores records, so the failures that Ctrl-C causes in workers are never stored."""
        self._deadline = time.monotonic() + (self.budget or math.inf)
        self._stored = records.latest(self.records_file)
        self._models: dict[Runner, ResidualModel] = {}
        self._profiles: dict[Job, PassProfile] = {}  # of the jobs that wait for a share of the budget
        self._pool = WorkerPool(self._runners())
        with contextlib.closing(self._pool):
            if self.budget:
                (settled,) = self._pool.map_unordered([functools.partial(self._profile_all, jobs)])
                yield from settled
                jobs = list(self._profiles)
            for outcome in self._pool.map_unordered([functools.partial(self._tune, job) for job in jobs]):
                if self.trial_log:
                    records.append(self.trial_log, outcome.timed)
                if outcome.record:
                    records.append(self.records_file, [outcome.record])
                yield outcome.result

    def _runners(self) -> list[Runner]:
        if not self.tracker:
            return [LocalRunner()]
        from tvm_ops.tuning import fleet

        return [*fleet.free_workers(self.tracker, self.key or "")]

    def _current_of(self, job: Job, runner: Runner) -> _Current:
        """Raises ValueError if no algorithm serves the job."""
        host, problem = runner.call("describe", 120, []), job.problem
        machine, threads = MACHINES[host["machine"]], self.threads or host["threads"]
        draft = Record(
            problem, host["cpu"], machine.name, threads, Plan("", ()), 0, among=job.family, name=job.name
        )
        if stored := self._stored.get(draft.subject):
            plan = planner.completed(problem, stored.plan, machine, threads)
            if not planner.objection(problem, plan, machine, threads):
                record = dataclasses.replace(draft if self.again else stored, plan=plan)
                return _Current(machine, problem, record, not self.again)
        if match := records.find(problem, machine, threads, job.family, host["cpu"]):
            return _Current(machine, problem, dataclasses.replace(draft, plan=match.plan), False)
        choice = choose_for_class(class_of(problem), machine, threads, job.family)
        return _Current(machine, choice.compiled_for, dataclasses.replace(draft, plan=choice.plan), False)

    def _profile_all(self, jobs: list[Job], runner: Runner) -> list[TuneResult]:
        """Times what each job runs today, largest first. Returns the results of those that get no profile."""
        assert self.budget
        end = self._deadline - (1 - _PROFILE_SHARE) * self.budget
        batch = 4 * worker_count(self.options.compilers)
        jobs = sorted(jobs, key=lambda job: job.calls * job.problem.work, reverse=True)
        settled, profiles, busy = {}, {}, False
        for first in range(0, len(jobs), batch):
            if busy or time.monotonic() >= end:
                break
            untuned = {}
            for job in jobs[first : first + batch]:
                try:
                    current = self._current_of(job, runner)
                except ValueError as refusal:
                    settled[job] = _failed(job, refusal)
                    continue
                if current.done:
                    settled[job] = _result_of(current.record, job)
                else:
                    untuned[job] = current
            with tempfile.TemporaryDirectory(prefix="tvm-ops-") as name:
                kernels = [each.kernel for each in untuned.values()]
                libraries = building.build_all(kernels, Path(name), self.options.compilers)
                for (job, current), library in zip(untuned.items(), libraries, strict=True):
                    try:
                        profiles[job] = _profile(job, current, library, runner, busy)
                    except MachineBusy:
                        busy = True
                    except CandidateError as error:
                        settled[job] = _failed(job, error)
        self._profiles = dict(sorted(profiles.items(), key=lambda entry: entry[1].weight, reverse=True))
        untimed = [job for job in jobs if job not in settled and job not in profiles]
        return [*settled.values(), *(TuneResult(job.name, busy=busy, calls=job.calls) for job in untimed)]

    def _tune(self, job: Job, runner: Runner) -> _Outcome:
        options = self.options
        if self.budget:
            # What earlier jobs left or overran goes to, or comes from, this one and those after it.
            waiting = list(self._profiles.values())[list(self._profiles).index(job) :]
            left = self._deadline - time.monotonic()
            seconds = min(divide_budget(waiting, left * self._pool.alive)[0], left, options.seconds)
            if seconds <= 0:
                today = waiting[0].seconds / job.calls
                return _Outcome(TuneResult(job.name, "", today, today, calls=job.calls))
            options = dataclasses.replace(options, seconds=seconds)
        try:
            current = self._current_of(job, runner)
            if current.done:
                return _Outcome(_result_of(current.record, job))
            space = SearchSpace(job.problem, current.machine, current.record.threads, job.family)
        except ValueError as refusal:
            return _Outcome(_failed(job, refusal))
        with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
            return self._search(job, current, space, options, runner, Path(folder))

    def _search(
        self,
        job: Job,
        current: _Current,
        space: SearchSpace,
        options: SearchOptions,
        runner: Runner,
        folder: Path,
    ) -> _Outcome:
        incumbent, class_kernel = current.record.plan, None
        if current.compiled_for != job.problem:
            incumbent = planner.guided_plan(job.problem, incumbent, space.machine, space.threads, job.family)
            (built,) = building.build_all([current.kernel], folder, options.compilers)
            class_kernel = built if isinstance(built, Path) else None
        if runner not in self._models:
            self._models[runner] = pretrained(space.machine.isa, current.record.cpu)
        trials = Trials(space, incumbent, options, runner, folder)
        search(trials, self._models[runner])
        winner = trials.pick_winner(self.with_dnnl and job.family == "auto", class_kernel)
        failures = tuple(f"{plan.algorithm} {plan.knobs}: {why}" for plan, why in trials.failures.items())
        if winner is None:
            count, busy = len(trials.tried), trials.measurer.too_busy
            return _Outcome(TuneResult(job.name, trials=count, failures=failures, busy=busy, calls=job.calls))
        timed = {
            plan: dataclasses.replace(current.record, plan=plan, **timing._asdict())
            for plan, timing in trials.timings.items()
        }
        self._models[runner].learn(list(timed.values()))
        record = dataclasses.replace(
            timed[winner.plan],
            backend="dnnl" if winner.dnnl_wins else "tvm",
            dnnl_seconds=winner.dnnl and winner.dnnl.cost,
        )
        result = dataclasses.replace(
            _result_of(record, job),
            before_seconds=winner.before and winner.before.cost,
            trials=len(trials.tried),
            failures=failures,
        )
        return _Outcome(result, record, tuple(timed.values()))


def _profile(job: Job, current: _Current, library: Path | str, runner: Runner, busy: bool) -> PassProfile:
    if isinstance(library, str):
        raise CandidateError(library)
    measurer, began = Measurer(runner, job.problem, current.record.threads, too_busy=busy), time.monotonic()
    (timing,) = measurer.time([str(library)], _PROFILE_SECONDS, 2)
    overhead = _LEAST_OVERHEAD + _OVERHEAD_PER_PROFILE * (time.monotonic() - began)
    return PassProfile(job.calls * timing.cost, overhead, headroom_of(job.problem, current.compiled_for))


def _failed(job: Job, error: Exception) -> TuneResult:
    return TuneResult(job.name, failures=(str(error),), calls=job.calls)


def _result_of(record: Record, job: Job) -> TuneResult:
    ours = record.backend != "dnnl"
    winner, seconds = (record.plan.algorithm, record.cost) if ours else ("dnnl", record.dnnl_seconds)
    return TuneResult(job.name, winner, None, seconds, record.dnnl_seconds, calls=job.calls)
