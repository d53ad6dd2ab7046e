"""Searches layers that no shipped trial holds, with xgboost and with the cost model alone, at equal trials.

The two winners and the untuned plan then race afresh, so that a lucky trial counts for nothing.
"""

import argparse
import math
import statistics

from tvm_ops.bench.one_thread import trials_on_one_thread
from tvm_ops.bench.random_layers import random_layer
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.tuning.jobs import Job, jobs_of
from tvm_ops.tuning.learning import Learner, experienced
from tvm_ops.tuning.search import search
from tvm_ops.tuning.space import Space

FIRST_SEED = 1000


def speedups(job: Job, learner: Learner, count: int) -> tuple[float, float]:
    """Over the untuned plan: by the cost model alone, and with the learner."""
    space = Space(job.problem, host_machine(), 1, job.family)
    plans = [space.default]
    for each in (Learner(), learner):
        with trials_on_one_thread(space, space.default, count) as trials:
            search(trials, each)
            plans.append(trials.ranked()[0])
    with trials_on_one_thread(space, space.default, len(plans)) as final:
        final.run(list(dict.fromkeys(plans)))
    untuned, alone, learnt = (final.timings[plan].cost for plan in plans)
    return untuned / alone, untuned / learnt


def summary(found: list[tuple[float, float]]) -> str:
    alone, learnt = map(statistics.geometric_mean, zip(*found, strict=True))
    error = statistics.stdev(math.log(second / first) for first, second in found) / math.sqrt(len(found))
    return f"cost model alone {alone:.3f}x, with xgboost {learnt:.3f}x: {learnt / alone:.3f} ± {error:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--trials", type=int, default=4)
    args = parser.parse_args()
    learner, found = experienced(host_machine().isa, cpu_name()), []
    for job in jobs_of(random_layer(FIRST_SEED + number) for number in range(args.layers)):
        found.append(speedups(job, learner, args.trials))
        print(f"{job.name:32}{found[-1][0]:6.2f}x{found[-1][1]:6.2f}x", flush=True)
    print(summary(found))


if __name__ == "__main__":
    main()
