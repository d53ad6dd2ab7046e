"""Fit the cost model's weights to the shipped trials, or to those that `tune --trial-log` wrote."""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import ISAS, MACHINES
from tvm_ops.planning import planner, records
from tvm_ops.planning.weights import FILE, SETS, Weights, select, set_name
from tvm_ops.tuning.learning import buildable, shipped_trials

_STEPS = 20
_NOISE = 0.08  # of a timing, in log time. Larger residuals count less, since a disturbed run is only slow.
_PRIOR = 0.25  # how far a weight's log is expected to move from its start
_LEVEL_SHARE = 0.3  # what plans are ranked by is their ratio within a problem, so its level counts less
_FOLDS = 6


@dataclass(frozen=True)
class Sample:
    """A trial, and the cycles of its busiest thread by model and cause."""

    trial: records.Record
    cycles: dict[tuple[str, str], float]

    def predicted(self, weights: Weights) -> float:
        return sum(n * weights.get(model, {}).get(cause, 1.0) for (model, cause), n in self.cycles.items())


def samples_of(trials: Iterable[records.Record]) -> list[Sample]:
    """Of the trials whose algorithms have weights. Of plans that do the same work, the least disturbed."""
    found = {}
    for trial in sorted(buildable(trials), key=lambda trial: trial.cost, reverse=True):
        plan = trial.plan
        estimate = ALGORITHMS[plan.algorithm].estimate(trial.problem, MACHINES[trial.machine], plan.knobs)
        if estimate and estimate.model:
            share = planner.busiest_share(estimate.tasks, trial.threads)
            cycles = {(estimate.model, cause): count * share for cause, count in estimate.cycles.items()}
            found[trial.subject, trial.name, *cycles.items()] = Sample(trial, cycles)
    return sorted(found.values(), key=lambda sample: sample.trial.name)


def _memberships(groups: Iterable[object]) -> np.ndarray:
    """A row for each, with a one in the column of its group."""
    numbers: dict[object, int] = {}
    columns = [numbers.setdefault(group, len(numbers)) for group in groups]
    return np.eye(len(numbers))[columns]


def fit(samples: Sequence[Sample], start: Weights) -> Weights:
    """A weight that the samples say little about stays near that of `start`, or else near one."""
    known = {(model, cause) for model in start for cause in start[model]}
    terms = sorted(known.union(*(sample.cycles for sample in samples)))
    causes = sorted({cause for _, cause in terms})
    first = np.array([start.get(model, {}).get(cause, 1.0) for model, cause in terms])
    cycles = np.array([[sample.cycles.get(term, 0.0) for term in terms] for sample in samples]) * first
    seconds = np.array([sample.trial.cost for sample in samples])
    # A weight's log is a part that all models share for its cause, plus a part of its own.
    parts = np.hstack([[[cause == other for other in causes] for _, cause in terms], np.eye(len(terms))])
    cpus = _memberships((each.trial.cpu, each.trial.threads) for each in samples)
    problems = _memberships((each.trial.subject, each.trial.name) for each in samples)

    def centred(values: np.ndarray, trust: np.ndarray) -> np.ndarray:
        for members, share in ((cpus, 1.0), (problems, 1 - _LEVEL_SHARE)):  # a CPU's clock rate is unknown
            shares = members.T * trust
            values = values - share * members @ (shares / shares.sum(axis=1, keepdims=True) @ values)
        return values

    logs, trust = np.zeros(parts.shape[1]), np.ones(len(samples))
    for _ in range(_STEPS):
        scaled = cycles * np.exp(parts @ logs)
        residuals = centred(np.log(scaled.sum(axis=1) / seconds), trust)
        slopes = centred(scaled / scaled.sum(axis=1, keepdims=True), trust) @ parts
        trust = 1 / (_NOISE**2 + residuals**2)
        curvature = slopes.T * trust @ slopes + np.eye(len(logs)) / _PRIOR**2
        logs -= 0.5 * np.linalg.solve(curvature, slopes.T * trust @ residuals + logs / _PRIOR**2)
    weights: Weights = {}
    for (model, cause), weight in zip(terms, first * np.exp(parts @ logs), strict=True):
        weights.setdefault(model, {})[cause] = float(f"{weight:.3g}")
    return weights


def regrets(samples: Sequence[Sample], weights: Weights) -> list[float]:
    """For each problem, the time of the timed plan that these weights choose over that of the best."""
    problems: dict[object, list[Sample]] = {}
    for sample in samples:
        problems.setdefault(sample.trial.subject, []).append(sample)
    return [
        min(timed, key=lambda each: each.predicted(weights)).trial.cost
        / min(each.trial.cost for each in timed)
        for timed in problems.values()
    ]


def folds(samples: Sequence[Sample]) -> list[tuple[list[Sample], list[Sample]]]:
    """Samples to fit to, and others to judge by. All passes and layouts of a layer are on one side."""
    numbers: dict[object, int] = {}
    layers = ((each.trial.problem.extents, each.trial.problem.flops) for each in samples)
    places = [numbers.setdefault(layer, len(numbers)) % _FOLDS for layer in layers]
    pairs = list(zip(samples, places, strict=True))
    return [
        ([each for each, at in pairs if at != fold], [each for each, at in pairs if at == fold])
        for fold in (set(places) if len(numbers) > 1 else ())
    ]


def _summary(found: list[float]) -> str:
    return (
        f"mean {statistics.geometric_mean(found):.3f}, worst {max(found):.2f}" if found else "too few layers"
    )


def samples_by_set(trials: Iterable[records.Record]) -> dict[str, list[Sample]]:
    """In the order to fit them: each set comes after the one that it starts from."""
    found: dict[str, list[Sample]] = {}
    for sample in samples_of(trials):
        found.setdefault(set_name(MACHINES[sample.trial.machine].isa, sample.trial.cpu), []).append(sample)
    return dict(sorted(found.items()))


def all_shipped_trials() -> list[records.Record]:
    return [trial for isa in ISAS for trial in shipped_trials(isa)]


def refit(trials: Iterable[records.Record], kept: dict[str, Weights]) -> None:
    """Writes the sets that these trials give, and the others of `kept`."""
    sets = dict(kept)
    for name, samples in samples_by_set(trials).items():
        sets.pop(name, None)
        start = select(sets, name)
        held_out = [each for seen, unseen in folds(samples) for each in regrets(unseen, fit(seen, start))]
        sets[name] = fit(samples, start)
        print(f"{name}, {len(samples)} trials. The time of the chosen plan over that of the best timed:")
        print(f"  the earlier weights  {_summary(regrets(samples, select(SETS, name)))}")
        print(f"  held-out layers      {_summary(held_out)}")
        print(f"  fitted layers        {_summary(regrets(samples, sets[name]))}")
    FILE.write_text(json.dumps(sets, indent=1, sort_keys=True) + "\n")
    print(f"Wrote {FILE}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("tvm-ops bench fit", description=__doc__)
    parser.add_argument("logs", type=Path, nargs="*", metavar="TRIALS.jsonl")
    if logs := parser.parse_args(argv).logs:
        refit([trial for path in logs for trial in records.read(path).values()], SETS)
    else:
        refit(all_shipped_trials(), {})


if __name__ == "__main__":
    main()
