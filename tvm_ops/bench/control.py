"""Search layers that no shipped trial holds, with xgboost and with the cost model alone, at equal trials."""

import argparse
import contextlib
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm_ops.bench.random_layers import random_layer
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.problem import arguments
from tvm_ops.tuning.jobs import Job, jobs_of
from tvm_ops.tuning.learning import ResidualModel, pretrained
from tvm_ops.tuning.runner import LocalRunner, Runner
from tvm_ops.tuning.search import search
from tvm_ops.tuning.space import SearchSpace
from tvm_ops.tuning.trials import SearchOptions, Trials

_FIRST_SEED = 1000


def speedups(job: Job, model: ResidualModel, count: int, runner: Runner, folder: Path) -> tuple[float, float]:
    """Over the untuned plan: by the cost model alone, and with xgboost."""
    space = SearchSpace(job.problem, host_machine(), 1, job.family)
    options, plans = SearchOptions(math.inf, count, 2, cpu_time=True), [space.default]
    for each in (ResidualModel(), model):
        search(trials := Trials(space, space.default, options, runner, folder), each)
        plans.append(trials.ranked()[0])
    again = Trials(space, space.default, options, runner, folder)  # so that a lucky trial counts for nothing
    again.run(list(dict.fromkeys(plans)))
    untuned, alone, learnt = (again.timings[plan].cost for plan in plans)
    return untuned / alone, untuned / learnt


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("tvm-ops bench tuner", description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--trials", type=int, default=4)
    args = parser.parse_args(argv)
    layers, count = arguments.integer("--layers", args.layers, 2), arguments.integer("--trials", args.trials)
    model, found = pretrained(host_machine().isa, cpu_name()), []
    with contextlib.closing(LocalRunner()) as runner, tempfile.TemporaryDirectory() as folder:
        for job in jobs_of(random_layer(_FIRST_SEED + number) for number in range(layers)):
            found.append(speedups(job, model, count, runner, Path(folder)))
            print(f"{job.name:32}{found[-1][0]:6.2f}x{found[-1][1]:6.2f}x", flush=True)
    alone, learnt = map(statistics.geometric_mean, zip(*found, strict=True))
    error = statistics.stdev(math.log(second / first) for first, second in found) / math.sqrt(len(found))
    print(f"cost model alone {alone:.3f}x, with xgboost {learnt:.3f}x: {learnt / alone:.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
