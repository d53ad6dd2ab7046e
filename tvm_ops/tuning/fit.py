"""Fits the cost model's weights to the trials that `tvm-ops tune --trial-log` wrote.

python -m tvm_ops.tuning.fit TRIALS.jsonl
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning import planner, records

_STEPS = 40
_NOISE = 0.08  # of a timing, in log time. Larger residuals count less, since a disturbed run is only slow.
_PRIOR = 0.5  # how far a weight's log is expected to move from its first-principles value of zero
_LEVEL_SHARE = 0.3  # what plans are ranked by is their ratio within a problem, so its level counts less


def fit(trials: Sequence[records.Record]) -> tuple[dict[str, dict[str, float]], float]:
    """The weights, and the median error of a predicted ratio between plans of one problem, in log time."""
    rows, seconds, batches = [], [], []
    for trial in trials:
        estimate = ALGORITHMS[trial.plan.algorithm].estimate(
            trial.problem, MACHINES[trial.machine], trial.plan.knobs
        )
        if estimate and estimate.model:
            share = planner.busiest_share(estimate.tasks, trial.threads)
            rows.append(
                {(estimate.model, cause): cycles * share for cause, cycles in estimate.cycles.items()}
            )
            seconds.append(trial.cost)
            batches.append((trial.subject, trial.name))
    terms, causes = (
        sorted({term for row in rows for term in row}),
        sorted({cause for row in rows for _, cause in row}),
    )
    cycles = np.array([[row.get(term, 0.0) for term in terms] for row in rows])
    # A weight's log is a part that all models share for its cause, plus a part of its own.
    parts = np.hstack([[[cause == other for other in causes] for _, cause in terms], np.eye(len(terms))])
    numbers = {batch: number for number, batch in enumerate(dict.fromkeys(batches))}
    members = np.eye(len(numbers))[[numbers[batch] for batch in batches]]

    def centred(values: np.ndarray, level_share: float = _LEVEL_SHARE) -> np.ndarray:
        values = values - values.mean(axis=0)  # the clock rate is unknown
        return values - (1 - level_share) * members @ ((members / members.sum(axis=0)).T @ values)

    logs = np.zeros(parts.shape[1])
    for _ in range(_STEPS):
        scaled = cycles * np.exp(parts @ logs)
        errors = np.log(scaled.sum(axis=1) / seconds)
        residuals, slopes = centred(errors), centred(scaled / scaled.sum(axis=1, keepdims=True) @ parts)
        trusted = slopes.T / (_NOISE * np.maximum(_NOISE, abs(residuals)))
        curvature = trusted @ slopes + np.eye(len(logs)) / _PRIOR**2
        logs -= 0.5 * np.linalg.solve(curvature, trusted @ residuals + logs / _PRIOR**2)
    weights: dict[str, dict[str, float]] = {}
    for (model, cause), weight in zip(terms, np.exp(parts @ logs), strict=True):
        weights.setdefault(model, {})[cause] = float(f"{weight:.3g}")
    return weights, float(np.median(abs(centred(errors, 0))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=Path)
    weights, error = fit(list(records.read(parser.parse_args().trials).values()))
    planner.WEIGHTS_FILE.write_text(json.dumps(weights, indent=1) + "\n")
    print(f"Wrote {planner.WEIGHTS_FILE}. Median error within a problem: {error:.1%}")


if __name__ == "__main__":
    main()
