"""Shares jobs among the measuring machines. Each job stays on one, so that its times compare."""

import dataclasses
import functools
import queue
import tempfile
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

from tvm_ops.machine.table import MACHINES
from tvm_ops.planning import records
from tvm_ops.planning.records import Record
from tvm_ops.runtime import background
from tvm_ops.tuning import fleet
from tvm_ops.tuning.jobs import Job
from tvm_ops.tuning.metaschedule import Searcher
from tvm_ops.tuning.report import TuneResult
from tvm_ops.tuning.runner import LocalRunner, Runner, RunnerLost
from tvm_ops.tuning.space import Space
from tvm_ops.tuning.trials import Budget, Trials

_STOPPING_SECONDS = 2  # enough to leave MetaSchedule; a long spell of planning is not waited for


@dataclass(frozen=True)
class _Outcome:
    result: TuneResult
    record: Record | None = None
    timed: tuple[Record, ...] = ()


@dataclass
class Session:
    budget: Budget
    threads: int | None
    with_dnnl: bool
    again: bool
    records_file: Path
    trial_log: Path | None
    tracker: str | None
    key: str | None

    def run(self, jobs: list[Job]) -> Generator[TuneResult, None, None]:
        """Only this thread stores records, so the failures that Ctrl-C causes in workers are never stored."""
        runners: list[Runner] = (
            [*fleet.claim(self.tracker, self.key or "")] if self.tracker else [LocalRunner()]
        )
        self._stored = records.latest(self.records_file)
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[_Outcome | BaseException] = queue.SimpleQueue()
        servers = [background.Thread(functools.partial(self._serve, each)) for each in runners]
        try:
            for job in jobs:
                self._waiting.put(job)
            for server in servers:
                server.start()
            left, alive = len(jobs), len(runners)
            while left:
                outcome = self._finished.get()
                if isinstance(outcome, RunnerLost) and (alive := alive - 1):
                    continue
                if isinstance(outcome, BaseException):
                    raise outcome
                if self.trial_log:
                    records.append(self.trial_log, outcome.timed)
                if outcome.record:
                    records.append(self.records_file, [outcome.record])
                left -= 1
                yield outcome.result
        finally:
            for runner, server in zip(runners, servers, strict=True):
                server.called_off = True
                runner.close()
                self._waiting.put(None)
            for server in filter(background.Thread.is_alive, servers):
                server.join(_STOPPING_SECONDS)

    def _serve(self, runner: Runner) -> None:
        searcher = Searcher()
        while job := self._waiting.get():
            try:
                with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
                    self._finished.put(self._tune(job, runner, searcher, Path(folder)))
            except BaseException as error:
                if isinstance(error, RunnerLost):
                    self._waiting.put(job)
                self._finished.put(error)
                return

    def _tune(self, job: Job, runner: Runner, searcher: Searcher, folder: Path) -> _Outcome:
        host = runner.ask("describe", 120, [])
        machine, threads = MACHINES[host["machine"]], self.threads or host["threads"]
        try:
            space = Space(job.problem, machine, threads, job.family)
        except ValueError as refusal:
            return _Outcome(TuneResult(job.name, failures=(str(refusal),)))
        draft = Record(
            job.problem, host["cpu"], machine.name, threads, space.default, 0, among=job.family, name=job.name
        )
        stored = self._stored.get(draft.subject)
        if stored and space.suits(stored.plan):
            if not self.again:
                return _Outcome(_result_of(stored, job.name))
            incumbent = stored.plan
        else:
            match = records.find(job.problem, machine, threads, job.family, host["cpu"])
            incumbent = match.plan if match else space.default

        trials = Trials(space, incumbent, self.budget, runner, folder)
        searcher.search(trials)
        verdict = trials.final(self.with_dnnl and job.family == "auto")
        failures = tuple(f"{plan.algorithm} {plan.knobs}: {why}" for plan, why in trials.failures.items())
        if verdict is None:
            return _Outcome(
                TuneResult(job.name, trials=len(trials.tried), failures=failures, busy=trials.too_busy)
            )
        timed = {
            plan: dataclasses.replace(
                draft, plan=plan, seconds=timing.seconds, pack_seconds=timing.pack_seconds
            )
            for plan, timing in trials.timings.items()
        }
        record = dataclasses.replace(
            timed[verdict.plan],
            backend="dnnl" if verdict.dnnl_wins else "tvm",
            dnnl_seconds=verdict.dnnl and verdict.dnnl.cost,
        )
        before = trials.timings[incumbent].cost if incumbent in trials.timings else None
        result = dataclasses.replace(
            _result_of(record, job.name), before_seconds=before, trials=len(trials.tried), failures=failures
        )
        return _Outcome(result, record, tuple(timed.values()))


def _result_of(record: Record, name: str) -> TuneResult:
    if record.backend == "dnnl":
        return TuneResult(name, "dnnl", None, record.dnnl_seconds, record.dnnl_seconds)
    return TuneResult(name, record.plan.algorithm, None, record.cost, record.dnnl_seconds)
