"""Makes the shipped records, trials and cost weights of this machine's instruction set anew, in a clone.

All plans are chosen and compiled first, so the machine need be idle only for the last minutes.
"""

import argparse
import contextlib
import dataclasses
import lzma
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from tvm_ops.bench import SUITE
from tvm_ops.compiler.worker import in_parallel
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.planning import records
from tvm_ops.planning.records import Record
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime.folders import write_atomically
from tvm_ops.runtime.threads import get_num_threads
from tvm_ops.tuning import building, fit
from tvm_ops.tuning.jobs import Job, in_layouts, jobs_of
from tvm_ops.tuning.learning import Learner, shipped_trials, trials_file
from tvm_ops.tuning.runner import LocalRunner, Runner
from tvm_ops.tuning.search import next_batch
from tvm_ops.tuning.space import Space
from tvm_ops.tuning.trials import Limits, Trials
from tvm_ops.workloads.files import layers_of

_PASSES = ("forward", "data", "weights", "argmax")


class Field(NamedTuple):
    """The plans that race for one job. The first is the cost model's."""

    job: Job
    space: Space
    plans: list[Plan]


def suite_jobs(layouts: Sequence[str]) -> list[Job]:
    layers = in_layouts(layers_of(SUITE), layouts)
    return jobs_of(
        dataclasses.replace(layer, passes=tuple(which for which in _PASSES if which in layer.problems))
        for layer in layers
    )


def compiled_field(job: Job, learner: Learner, count: int) -> Field:
    space = Space(job.problem, host_machine(), get_num_threads(), job.family)
    match = records.find(job.problem, space.machine, space.threads)
    first = space.without_twins([space.default, *([match.plan] if match else [])], [])
    plans = next_batch(space, learner, {}, (), first, count)
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        jobs = [(job.problem, plan, space.machine, Path(folder, f"{at}.so")) for at, plan in enumerate(plans)]
        in_parallel(building.build, jobs, progress=False)
    return Field(job, space, plans)


def timed(field: Field, runner: Runner) -> tuple[Record, list[Record]]:
    """The checked winner, and every trial."""
    job, space, plans = field
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        trials = Trials(space, plans[0], Limits(0, None), runner, Path(folder))
        trials.run(plans)
        verdict = trials.final(with_dnnl=False)
    if not verdict:
        raise RuntimeError(f"{job.name}: {trials.failures or 'the machine was busy'}")
    found = {
        plan: Record(job.problem, cpu_name(), space.machine.name, space.threads, plan, *timing, name=job.name)
        for plan, timing in trials.timings.items()
    }
    return found[verdict.plan], list(found.values())


def publish(winners: Sequence[Record], trials: Sequence[Record]) -> None:
    def text(lines: Sequence[Record]) -> bytes:
        return "".join(each.to_line() + "\n" for each in lines).encode()

    write_atomically(records.shipped_file(host_machine().isa), text(winners))
    write_atomically(trials_file(host_machine().isa), lzma.compress(text(trials)))
    fit.refit(trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", default=["NDHWC"])
    parser.add_argument("--trials", type=int, default=12, help="plans for each pass (default: 12)")
    args = parser.parse_args()
    learner = Learner(shipped_trials(host_machine().isa))
    fields = [
        compiled_field(job, learner, args.trials) for job in tqdm(suite_jobs(args.layouts), "compiling")
    ]
    with contextlib.closing(LocalRunner()) as runner:
        results = [timed(field, runner) for field in tqdm(fields, "timing")]
    publish([winner for winner, _ in results], [trial for _, trials in results for trial in trials])


if __name__ == "__main__":
    main()
