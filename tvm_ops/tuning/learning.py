"""Learns, with xgboost, by how much the cost model misjudges a plan beside the others of its problem."""

import dataclasses
import hashlib
import lzma
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xgboost

from tvm_ops.dispatch import fingerprint
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import cpu_name, is_intel
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.planning import planner, records
from tvm_ops.planning.records import Record
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime import cache

Features = dict[str, float]

_SETTINGS = {"max_depth": 4, "eta": 0.1, "min_child_weight": 5, "colsample_bytree": 0.4}
_SETTINGS |= {"base_score": 0.0, "nthread": 1}
_ROUNDS = 80
_MAX_RESIDUAL = 0.5  # in log time. How far a bad plan is behind teaches nothing about good ones
_GROWTH = 1.1  # of the trials, after which it trains again


def trials_file(isa: str) -> Path:
    return records.shipped_file(isa).with_suffix(".trials.xz")


def shipped_trials(isa: str) -> list[Record]:
    path = trials_file(isa)
    return (
        list(map(Record.from_line, lzma.decompress(path.read_bytes()).splitlines())) if path.exists() else []
    )


def buildable(trials: Iterable[Record]) -> Iterator[Record]:
    """Those that this release can build, with any knobs that they predate."""
    for trial in trials:
        subject = (MACHINES[trial.machine], trial.threads)
        plan = planner.completed(trial.problem, trial.plan, *subject)
        if not planner.objection(trial.problem, plan, *subject):
            yield dataclasses.replace(trial, plan=plan)


def features_of(
    problem: Problem, machine: Machine, cpu: str, threads: int, plans: Sequence[Plan]
) -> list[Features]:
    """Mostly by how each differs from the best predicted, so that they mean the same in every problem."""
    estimates = [ALGORITHMS[plan.algorithm].estimate(problem, machine, plan.knobs) for plan in plans]
    cycles = [planner.weighted_cycles(each, machine, threads, cpu) for each in estimates if each]
    totals = [sum(each.values()) for each in cycles]
    best = int(np.argmin(totals))
    found = []
    for plan, estimate, causes, total in zip(plans, estimates, cycles, totals, strict=True):
        assert estimate
        best_knobs = plans[best].knobs if plan.algorithm == plans[best].algorithm else {}
        found.append(
            {
                "predicted": math.log(total),
                "slowdown": math.log(total / totals[best]),
                "on Intel": is_intel(cpu),
                "tasks per thread": float(estimate.tasks) / threads,
                "flops per byte": problem.flops / problem.nbytes,
                f"is {estimate.model or plan.algorithm}": 1.0,
                f"{plan.algorithm} against {plans[best].algorithm}": 1.0,
                **{f"share of {cause}": count / total for cause, count in causes.items()},
                **{
                    f"more {cause}": (causes.get(cause, 0) - cycles[best].get(cause, 0)) / totals[best]
                    for cause in causes | cycles[best]
                },
                **{f"knob {knob}": value for knob, value in plan.settings},
                **{
                    f"step in {knob}": math.log1p(plan.knobs[knob]) - math.log1p(best_knobs[knob])
                    for knob in best_knobs
                },
            }
        )
    return found


def _matrix(rows: Sequence[Features], columns: Sequence[str]) -> np.ndarray:
    return np.array([[row.get(name, 0.0) for name in columns] for row in rows], np.float32)


def _residuals_by(booster: xgboost.Booster | None, rows: Sequence[Features]) -> np.ndarray:
    if booster is None:
        return np.zeros(len(rows))
    return booster.inplace_predict(_matrix(rows, booster.feature_names or ()), validate_features=False)


class ResidualModel:
    """Learns from the trials that it is given what `prior`, a booster of earlier ones, still gets wrong."""

    def __init__(self, prior: xgboost.Booster | None = None, cpu: str = "") -> None:
        self.booster: xgboost.Booster | None = None
        self._prior, self._cpu = prior, cpu or cpu_name()
        self._rows: list[Features] = []
        self._residuals: list[float] = []
        self._trained_on = 0

    def learn(self, trials: Iterable[Record]) -> "ResidualModel":
        groups: dict[object, list[Record]] = {}  # whose times compare
        for trial in buildable(trials):
            groups.setdefault((trial.subject, trial.name), []).append(trial)
        for group in groups.values():
            first, plans = group[0], [each.plan for each in group]
            rows = features_of(first.problem, MACHINES[first.machine], first.cpu, first.threads, plans)
            residuals = np.log([each.cost for each in group]) - self._prior_times(rows)
            self._rows += rows
            self._residuals += list((residuals - np.median(residuals)).clip(-_MAX_RESIDUAL, _MAX_RESIDUAL))
        if len(self._rows) > _GROWTH * self._trained_on:
            columns = sorted({name for row in self._rows for name in row})
            matrix = _matrix(self._rows, columns)
            data = xgboost.DMatrix(matrix, self._residuals, feature_names=columns, nthread=1)
            self.booster, self._trained_on = xgboost.train(_SETTINGS, data, _ROUNDS), len(self._rows)
        return self

    def expected(
        self, problem: Problem, machine: Machine, threads: int, plans: Sequence[Plan]
    ) -> dict[Plan, float]:
        """Log times, in a unit of the problem's own. Untrained, they are the cost model's."""
        rows = features_of(problem, machine, self._cpu, threads, plans)
        times = self._prior_times(rows) + _residuals_by(self.booster, rows)
        return dict(zip(plans, times.tolist(), strict=True))

    def _prior_times(self, rows: Sequence[Features]) -> np.ndarray:
        return np.array([row["predicted"] for row in rows]) + _residuals_by(self._prior, rows)


def pretrained(isa: str, cpu: str) -> ResidualModel:
    """One that starts from the shipped trials. Training on them takes seconds, so that model is cached."""
    if not (path := trials_file(isa)).exists():
        return ResidualModel(cpu=cpu)
    packed = path.read_bytes()
    key = repr(
        (
            hashlib.sha256(packed).hexdigest(),
            fingerprint.of(*fingerprint.PLANNER, "tuning"),
            xgboost.__version__,
        )
    )
    if found := cache.read(key, ".ubj"):
        return ResidualModel(xgboost.Booster({"nthread": 1}, model_file=bytearray(found[1])), cpu)
    if prior := ResidualModel().learn(shipped_trials(isa)).booster:
        cache.write(key, ".ubj", bytes(prior.save_raw("ubj")))
    return ResidualModel(prior, cpu)
