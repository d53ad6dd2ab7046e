"""Make the shipped records, trials and cost weights of this CPU and instruction set anew, in a clone.

Trials go by one thread's CPU time, so the machine need be idle only to pick the winners.
"""

import argparse
import contextlib
import dataclasses
import lzma
import math
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from tvm_ops.bench import SUITE
from tvm_ops.bench.random_layers import random_layer
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.planning import planner, records
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.records import Record
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime.folders import write_atomically
from tvm_ops.tuning import fit
from tvm_ops.tuning.jobs import Job, in_layouts, jobs_of
from tvm_ops.tuning.learning import ResidualModel, pretrained, shipped_trials, trials_file
from tvm_ops.tuning.measurer import Timing
from tvm_ops.tuning.runner import LocalRunner, Runner
from tvm_ops.tuning.search import search
from tvm_ops.tuning.space import SearchSpace
from tvm_ops.tuning.trials import SearchOptions, Trials
from tvm_ops.workloads.files import layers_of

_PASSES = ("forward", "data", "weights", "argmax")
_THREADS, _FINALISTS = 2, 3


def suite_jobs(layouts: Sequence[str]) -> list[Job]:
    layers = in_layouts(layers_of(SUITE), layouts)
    return jobs_of(
        dataclasses.replace(layer, passes=tuple(which for which in _PASSES if which in layer.problems))
        for layer in layers
    )


def trials_of(job: Job, model: ResidualModel, count: int, runner: Runner, folder: Path) -> list[Record]:
    """On one thread: the untuned plans, any recorded one, and then the tuner's choices."""
    subject = (host_machine(), _THREADS, job.family)
    space, match = SearchSpace(job.problem, *subject), records.find(job.problem, *subject)
    kind = class_of(job.problem)
    of_class = planner.shared_plan(kind, *subject) or planner.default_plan(kind, *subject)
    first = [space.default, planner.guided_plan(job.problem, of_class, *subject)]
    trials = Trials(space, space.default, SearchOptions(math.inf, count, cpu_time=True), runner, folder)
    trials.run(space.without_duplicates([*first, *([match.plan] if match else [])], ()))
    search(trials, model)
    return [_record(job, 1, plan, timing) for plan, timing in trials.timings.items()]


def winner_of(job: Job, timed: Sequence[Record], runner: Runner, folder: Path) -> Record:
    """The most promising are timed on all threads, and the fastest is checked."""
    space = SearchSpace(job.problem, host_machine(), _THREADS, job.family)

    def expected(trial: Record) -> float:
        estimate = ALGORITHMS[trial.plan.algorithm].estimate(job.problem, space.machine, trial.plan.knobs)
        return trial.cost * planner.busiest_share(estimate.tasks, _THREADS) if estimate else math.inf

    plans = [trial.plan for trial in sorted(timed, key=expected)[:_FINALISTS]]
    trials = Trials(space, plans[0], SearchOptions(0, None), runner, folder)
    trials.run(plans)
    if not (winner := trials.pick_winner(with_dnnl=False)):
        raise RuntimeError(f"{job.name}: {trials.failures or 'the machine was busy'}")
    return _record(job, _THREADS, winner.plan, trials.timings[winner.plan])


def _record(job: Job, threads: int, plan: Plan, timing: Timing) -> Record:
    return Record(job.problem, cpu_name(), host_machine().name, threads, plan, *timing, name=job.name)


def publish(winners: Sequence[Record], trials: Sequence[Record]) -> None:
    """They replace what this CPU has shipped for their passes."""

    def text(old: Iterable[Record], new: Sequence[Record]) -> bytes:
        replaced = {each.subject for each in new}
        lines = [*(each for each in old if each.subject not in replaced), *new]
        return "".join(each.to_line() + "\n" for each in lines).encode()

    isa = host_machine().isa
    write_atomically(path := records.shipped_file(isa), text(records.latest(path).values(), winners))
    write_atomically(trials_file(isa), lzma.compress(text(shipped_trials(isa), trials)))
    fit.refit(fit.all_shipped_trials(), {})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("tvm-ops bench retime", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only these layers of the suite")
    parser.add_argument("--layouts", nargs="+", default=["NDHWC"])
    parser.add_argument("--trials", type=int, default=10, help="plans for each pass (default: 10)")
    parser.add_argument("--random", type=int, default=64, help="layers outside the suite (default: 64)")
    args = parser.parse_args(argv)
    suite = [job for job in suite_jobs(args.layouts) if not args.only or job.name.split()[0] in args.only]
    jobs = [*jobs_of(map(random_layer, range(args.random))), *suite]
    model = pretrained(host_machine().isa, cpu_name())
    with contextlib.closing(LocalRunner()) as runner, tempfile.TemporaryDirectory() as folder:
        timed = {
            job: trials_of(job, model, args.trials, runner, Path(folder)) for job in tqdm(jobs, "trials")
        }
        winners = [winner_of(job, timed[job], runner, Path(folder)) for job in tqdm(suite, "winners")]
    publish(winners, [trial for trials in timed.values() for trial in trials])


if __name__ == "__main__":
    main()
