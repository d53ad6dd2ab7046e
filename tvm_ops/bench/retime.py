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
from tvm_ops.tuning.learning import ResidualModel, pretrained, shipped_trials, trials_file, usable_by_problem
from tvm_ops.tuning.measurer import Timing
from tvm_ops.tuning.runner import LocalRunner, Runner
from tvm_ops.tuning.search import next_batch
from tvm_ops.tuning.space import SearchSpace
from tvm_ops.tuning.trials import SearchOptions, Trials, merged
from tvm_ops.workloads.files import layers_of

_PASSES = ("forward", "data", "weights", "argmax")
_THREADS, _FINALISTS = 2, 3


def suite_jobs(layouts: Sequence[str]) -> list[Job]:
    layers = in_layouts(layers_of(SUITE), layouts)
    return jobs_of(
        dataclasses.replace(layer, passes=tuple(which for which in _PASSES if which in layer.problems))
        for layer in layers
    )


def trials_of(
    job: Job, model: ResidualModel, count: int, earlier: Sequence[Record], runner: Runner
) -> list[Record]:
    """The earlier ones, and on one thread the untuned plans, any recorded one, and the tuner's choices."""
    subject = (host_machine(), _THREADS, job.family)
    space, match = SearchSpace(job.problem, *subject), records.find(job.problem, *subject)
    of_class = planner.default_plan(class_of(job.problem), *subject)
    first = [space.default, planner.guided_plan(job.problem, of_class, *subject)]
    first += [match.plan] if match else []
    timings = {each.plan: Timing(each.seconds, each.pack_seconds) for each in earlier}
    for size in (count - count // 2, count // 2):
        ranked = sorted(timings, key=lambda plan: timings[plan].cost)
        measured = {plan: math.log(timings[plan].cost) for plan in ranked}
        batch = next_batch(space, model, measured, timings, space.without_duplicates(first, timings), size)
        with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
            trials = Trials(space, space.default, SearchOptions(0, None, cpu_time=True), runner, Path(folder))
            trials.run([*ranked[:2], *batch])
        timings = merged(timings, trials.timings)
    return [_record(job, 1, plan, timing) for plan, timing in timings.items()]


def winner_of(job: Job, timed: Sequence[Record], runner: Runner) -> Record:
    """The most promising are timed on all threads, and the fastest is checked."""
    space = SearchSpace(job.problem, host_machine(), _THREADS, job.family)

    def expected(trial: Record) -> float:
        estimate = ALGORITHMS[trial.plan.algorithm].estimate(job.problem, space.machine, trial.plan.knobs)
        return trial.cost * planner.busiest_share(estimate.tasks, _THREADS) if estimate else math.inf

    plans = [trial.plan for trial in sorted(timed, key=expected)[:_FINALISTS]]
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        trials = Trials(space, plans[0], SearchOptions(0, None), runner, Path(folder))
        trials.run(plans)
        winner = trials.pick_winner(with_dnnl=False)
    if not winner:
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
    parser.add_argument("--further", action="store_true", help="add to this CPU's shipped trials")
    args = parser.parse_args(argv)
    isa, cpu = host_machine().isa, cpu_name()
    suite = [job for job in suite_jobs(args.layouts) if not args.only or job.name.split()[0] in args.only]
    kept = usable_by_problem(each for each in shipped_trials(isa) if args.further and each.cpu == cpu)
    earlier, model = {group[0].name: group for group in kept}, pretrained(isa, cpu)
    jobs = [*jobs_of(map(random_layer, range(args.random))), *suite]
    with contextlib.closing(LocalRunner()) as runner:
        timed = {
            job: trials_of(job, model, args.trials, earlier.get(job.name, ()), runner)
            for job in tqdm(jobs, "trials")
        }
        winners = [winner_of(job, timed[job], runner) for job in tqdm(suite, "winners")]
    publish(winners, [trial for trials in timed.values() for trial in trials])


if __name__ == "__main__":
    main()
