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

from tvm_ops.compiler.worker import in_parallel, worker_count
from tvm_ops.dispatch.choice import choose_for_class
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.planning import planner, records
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.records import Record
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import building
from tvm_ops.tuning.budget_scheduler import Claim, allot, headroom_of
from tvm_ops.tuning.jobs import Job
from tvm_ops.tuning.learning import Learner, experienced
from tvm_ops.tuning.measurer import Crowded, Examiner
from tvm_ops.tuning.report import TuneResult
from tvm_ops.tuning.runner import CandidateError, LocalRunner, Runner
from tvm_ops.tuning.search import search
from tvm_ops.tuning.space import Space
from tvm_ops.tuning.trials import Limits, Trials
from tvm_ops.tuning.worker_pool import Crew

_SURVEY_SECONDS = 0.04  # of timing, for each pass
_SURVEY_SHARE = 0.5  # of the budget, at most
# Planning and the final take about a second. Making arrays and checking them grows as the survey's time does.
_LEAST_OVERHEAD, _OVERHEAD_PER_SURVEY = 1.0, 3.0


@dataclass(frozen=True)
class _Outcome:
    result: TuneResult
    record: Record | None = None
    timed: tuple[Record, ...] = ()


class _Start(NamedTuple):
    """What a job's calls run today, on one measuring machine."""

    machine: Machine
    compiled_for: Problem  # the job's problem, or its class
    record: Record  # with today's plan, and a time only if it is stored
    done: bool


@dataclass
class Session:
    limits: Limits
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
        self._learners: dict[Runner, Learner] = {}
        self._claims: dict[Job, Claim] = {}  # of the jobs that wait for a share of the budget
        self._crew = Crew(self._runners())
        with contextlib.closing(self._crew):
            if self.budget:
                (settled,) = self._crew.share([functools.partial(self._survey, jobs)])
                yield from settled
                jobs = list(self._claims)
            for outcome in self._crew.share([functools.partial(self._tune, job) for job in jobs]):
                if self.trial_log:
                    records.append(self.trial_log, outcome.timed)
                if outcome.record:
                    records.append(self.records_file, [outcome.record])
                yield outcome.result

    def _runners(self) -> list[Runner]:
        if not self.tracker:
            return [LocalRunner()]
        from tvm_ops.tuning import fleet

        return [*fleet.claim(self.tracker, self.key or "")]

    def _start_of(self, job: Job, runner: Runner) -> _Start:
        """Raises ValueError if no algorithm serves the job."""
        host, problem = runner.ask("describe", 120, []), job.problem
        machine, threads = MACHINES[host["machine"]], self.threads or host["threads"]
        draft = Record(
            problem, host["cpu"], machine.name, threads, Plan("", ()), 0, among=job.family, name=job.name
        )
        if stored := self._stored.get(draft.subject):
            plan = planner.completed(problem, stored.plan, machine, threads)
            if not planner.objection(problem, plan, machine, threads):
                record = dataclasses.replace(draft if self.again else stored, plan=plan)
                return _Start(machine, problem, record, not self.again)
        if match := records.find(problem, machine, threads, job.family, host["cpu"]):
            return _Start(machine, problem, dataclasses.replace(draft, plan=match.plan), False)
        choice = choose_for_class(class_of(problem), machine, threads, job.family)
        return _Start(machine, choice.compiled_for, dataclasses.replace(draft, plan=choice.plan), False)

    def _survey(self, jobs: list[Job], runner: Runner) -> list[TuneResult]:
        """Times what each job runs today, largest first, and makes its claim. Returns the rest's results."""
        assert self.budget
        end, batch = (
            self._deadline - (1 - _SURVEY_SHARE) * self.budget,
            4 * worker_count(self.limits.compilers),
        )
        waiting = sorted(jobs, key=lambda job: job.calls * job.problem.work, reverse=True)
        settled, claims, busy = [], {}, False
        while waiting and time.monotonic() < end and not busy:
            starts = {}
            for job in waiting[:batch]:
                try:
                    start = self._start_of(job, runner)
                except ValueError as refusal:
                    settled.append(TuneResult(job.name, failures=(str(refusal),), calls=job.calls))
                    continue
                if start.done:
                    settled.append(_result_of(start.record, job))
                else:
                    starts[job] = start
            del waiting[:batch]
            with tempfile.TemporaryDirectory(prefix="tvm-ops-") as name:
                libraries = self._build(list(starts.values()), Path(name))
                for (job, start), library in zip(starts.items(), libraries, strict=True):
                    try:
                        examiner = Examiner(runner, job.problem, start.record.threads, busy)
                        claims[job] = _claim(job, start, library, examiner)
                    except Crowded:
                        busy = True
                    except CandidateError as error:
                        settled.append(TuneResult(job.name, failures=(str(error),), calls=job.calls))
                    if busy:
                        waiting.append(job)
        self._claims = dict(sorted(claims.items(), key=lambda entry: entry[1].weight, reverse=True))
        return settled + [TuneResult(job.name, busy=busy, calls=job.calls) for job in waiting]

    def _build(self, starts: list[_Start], folder: Path) -> list[Path | str]:
        """The library of each, or why there is none. The sizes of a class share one."""
        kernels = [(start.compiled_for, start.record.plan, start.machine) for start in starts]
        paths = {kernel: folder / f"{folder.name}-today{at}.so" for at, kernel in enumerate(kernels)}
        jobs = [(*kernel, path) for kernel, path in paths.items()]
        errors = dict(
            zip(paths, in_parallel(building.build, jobs, False, self.limits.compilers), strict=True)
        )
        return [errors[kernel] or paths[kernel] for kernel in kernels]

    def _tune(self, job: Job, runner: Runner) -> _Outcome:
        limits = self.limits
        if self.budget:
            # What earlier jobs left or overran goes to, or comes from, this one and those after it.
            waiting = list(self._claims.values())[list(self._claims).index(job) :]
            left = self._deadline - time.monotonic()
            seconds = min(allot(waiting, left * self._crew.alive)[0], left, limits.seconds)
            if seconds <= 0:
                today = waiting[0].seconds / job.calls
                return _Outcome(TuneResult(job.name, "", today, today, calls=job.calls))
            limits = dataclasses.replace(limits, seconds=seconds)
        try:
            start = self._start_of(job, runner)
            if start.done:
                return _Outcome(_result_of(start.record, job))
            space = Space(job.problem, start.machine, start.record.threads, job.family)
        except ValueError as refusal:
            return _Outcome(TuneResult(job.name, failures=(str(refusal),), calls=job.calls))
        with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
            return self._search(job, start, space, limits, runner, Path(folder))

    def _search(
        self, job: Job, start: _Start, space: Space, limits: Limits, runner: Runner, folder: Path
    ) -> _Outcome:
        incumbent, class_kernel = start.record.plan, None
        if start.compiled_for != job.problem:
            incumbent = planner.guided_plan(job.problem, incumbent, space.machine, space.threads, job.family)
            (built,) = self._build([start], folder)
            class_kernel = built if isinstance(built, Path) else None
        if runner not in self._learners:
            self._learners[runner] = experienced(space.machine.isa, start.record.cpu)
        trials = Trials(space, incumbent, limits, runner, folder)
        search(trials, self._learners[runner])
        verdict = trials.final(self.with_dnnl and job.family == "auto", class_kernel)
        failures = tuple(f"{plan.algorithm} {plan.knobs}: {why}" for plan, why in trials.failures.items())
        if verdict is None:
            count, busy = len(trials.tried), trials.examiner.too_busy
            return _Outcome(TuneResult(job.name, trials=count, failures=failures, busy=busy, calls=job.calls))
        timed = {
            plan: dataclasses.replace(start.record, plan=plan, **timing._asdict())
            for plan, timing in trials.timings.items()
        }
        self._learners[runner].learn(list(timed.values()))
        record = dataclasses.replace(
            timed[verdict.plan],
            backend="dnnl" if verdict.dnnl_wins else "tvm",
            dnnl_seconds=verdict.dnnl and verdict.dnnl.cost,
        )
        result = dataclasses.replace(
            _result_of(record, job),
            before_seconds=verdict.before and verdict.before.cost,
            trials=len(trials.tried),
            failures=failures,
        )
        return _Outcome(result, record, tuple(timed.values()))


def _claim(job: Job, start: _Start, library: Path | str, examiner: Examiner) -> Claim:
    if isinstance(library, str):
        raise CandidateError(library)
    began = time.monotonic()
    (timing,) = examiner.time([str(library)], _SURVEY_SECONDS, 2)
    overhead = _LEAST_OVERHEAD + _OVERHEAD_PER_SURVEY * (time.monotonic() - began)
    return Claim(job.calls * timing.cost, overhead, headroom_of(job.problem, start.compiled_for))


def _result_of(record: Record, job: Job) -> TuneResult:
    ours = record.backend != "dnnl"
    winner, seconds = (record.plan.algorithm, record.cost) if ours else ("dnnl", record.dnnl_seconds)
    return TuneResult(job.name, winner, None, seconds, record.dnnl_seconds, calls=job.calls)
