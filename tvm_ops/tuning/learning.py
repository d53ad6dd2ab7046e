"""Learns, with xgboost, by how much the cost model misjudges a plan beside the others of its problem."""

import dataclasses
import lzma
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xgboost

from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import MACHINES, Machine
from tvm_ops.planning import planner, records
from tvm_ops.planning.records import Record
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan

Features = dict[str, float]

_SETTINGS = {"max_depth": 4, "eta": 0.1, "min_child_weight": 5, "colsample_bytree": 0.4, "base_score": 0.0}
_ROUNDS = 80
_GREATEST_MISS = 0.5  # in log time. How far a bad plan is behind teaches nothing about good ones
_GROWTH = 1.1  # of the trials, after which it trains again


def trials_file(isa: str) -> Path:
    return records.shipped_file(isa).with_suffix(".trials.xz")


def shipped_trials(isa: str) -> list[Record]:
    path = trials_file(isa)
    return (
        list(map(Record.from_line, lzma.decompress(path.read_bytes()).splitlines())) if path.exists() else []
    )


def usable_by_problem(trials: Iterable[Record]) -> list[list[Record]]:
    """Those that this release can build, in groups whose times compare."""
    groups: dict[object, dict[Plan, Record]] = {}
    for trial in trials:
        subject = (MACHINES[trial.machine], trial.threads)
        plan = planner.completed(trial.problem, trial.plan, *subject)
        if not planner.objection(trial.problem, plan, *subject):
            groups.setdefault((trial.subject, trial.name), {})[plan] = dataclasses.replace(trial, plan=plan)
    return [list(group.values()) for group in groups.values()]


def features_of(problem: Problem, machine: Machine, threads: int, plans: Sequence[Plan]) -> list[Features]:
    """Mostly by how each differs from the best predicted, so that they mean the same in every problem."""
    estimates = [ALGORITHMS[plan.algorithm].estimate(problem, machine, plan.knobs) for plan in plans]
    cycles = [planner.weighted_cycles(each, machine, threads) for each in estimates if each]
    totals = [sum(each.values()) for each in cycles]
    best = int(np.argmin(totals))
    found = []
    for plan, estimate, causes, total in zip(plans, estimates, cycles, totals, strict=True):
        assert estimate
        rival = plans[best].knobs if plan.algorithm == plans[best].algorithm else {}
        found.append(
            {
                "predicted": math.log(total),
                "slowdown": math.log(total / totals[best]),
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
                    f"step in {knob}": math.log1p(plan.knobs[knob]) - math.log1p(rival[knob])
                    for knob in rival
                },
            }
        )
    return found


class Learner:
    """Starts from earlier trials, such as those shipped, and learns on from each problem that is tuned."""

    def __init__(self, trials: Iterable[Record] = ()) -> None:
        self._rows: list[Features] = []
        self._misses: list[float] = []
        self._booster: xgboost.Booster | None = None
        self._trained_on = 0
        self.learn(trials)

    def learn(self, trials: Iterable[Record]) -> None:
        for group in usable_by_problem(trials):
            first = group[0]
            rows = features_of(
                first.problem, MACHINES[first.machine], first.threads, [each.plan for each in group]
            )
            misses = np.log([each.cost for each in group]) - [row["predicted"] for row in rows]
            self._rows += rows
            self._misses += list((misses - np.median(misses)).clip(-_GREATEST_MISS, _GREATEST_MISS))
        if len(self._rows) > _GROWTH * self._trained_on:
            self._columns = sorted({name for row in self._rows for name in row})
            data = xgboost.DMatrix(self._matrix(self._rows), self._misses, nthread=1)
            self._booster = xgboost.train(_SETTINGS | {"nthread": 1}, data, _ROUNDS)
            self._trained_on = len(self._rows)

    def expected(
        self, problem: Problem, machine: Machine, threads: int, plans: Sequence[Plan]
    ) -> dict[Plan, float]:
        """Log times, in a unit of the problem's own. Untrained, they are the cost model's."""
        rows = features_of(problem, machine, threads, plans)
        misses = self._booster.inplace_predict(self._matrix(rows)) if self._booster else np.zeros(len(rows))
        return {
            plan: row["predicted"] + float(miss) for plan, row, miss in zip(plans, rows, misses, strict=True)
        }

    def _matrix(self, rows: Sequence[Features]) -> np.ndarray:
        return np.array([[row.get(name, 0.0) for name in self._columns] for row in rows], np.float32)
