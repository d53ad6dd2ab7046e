"""Runs MetaSchedule's task scheduler and xgboost cost model over our plans.

Nearly every knob changes the compute, so no trace over one module can span a space. A candidate is
therefore an empty module that carries its plan as an attribute, and our builder compiles the plan.
"""

import json
import math
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig, XGBModel

from tvm_ops.problem.plan import Plan
from tvm_ops.tuning import selection
from tvm_ops.tuning.trials import Trials

_WARM_UP_TRIALS = 12
_FEATURES = 128
_CONSIDERED = 200  # plans scored for each batch
_DEPARTURE_COST = 0.05  # where the prediction cannot tell, the algorithm's own choice is more likely right
_LEAST_SCORE = 0.1
_INTRINSICS = "tvm.s_tir.tensor_intrin"


class Searcher:
    """Searches one problem after another. What the cost model learns from each carries over."""

    def __init__(self) -> None:
        self.features = _Features()
        self.model = XGBModel(
            extractor=self.features,
            config=XGBConfig(max_depth=3, min_child_weight=1, eta=0.3, nthread=1),
            num_warmup_samples=_WARM_UP_TRIALS,
            early_stopping_rounds=3,
            verbose_eval=0,
        )

    def search(self, trials: Trials) -> None:
        self.features.describe = trials.space.features
        # TuneContext imports TVM's stock intrinsics, which takes half a minute. We use none of them.
        placeholder = types.ModuleType(_INTRINSICS)
        sys.modules.setdefault(_INTRINSICS, placeholder)
        try:
            context = ms.TuneContext(
                _carrying(trials.space.problem.to_json()),
                target="llvm",
                space_generator=ms.space_generator.ScheduleFn(lambda schedule: None, [], [], {}),
                search_strategy=(strategy := _Strategy(trials, self.model)),
                num_threads=1,
            )
        finally:
            if sys.modules.get(_INTRINSICS) is placeholder:
                del sys.modules[_INTRINSICS]
        ms.tune_tasks(
            tasks=[context],
            task_weights=[1.0],
            work_dir="",
            max_trials_global=2**30,
            builder=_Builder(trials),
            runner=_Runner(trials),
            database=ms.database.MemoryDatabase(),
            cost_model=self.model,
            measure_callbacks=[],
            task_scheduler="round-robin",
        )
        strategy.context = None  # the two refer to each other through C++, where Python cannot collect them


def _carrying(value: Any) -> tvm.IRModule:
    return tvm.IRModule(attrs={"carries": json.dumps(value)})


def _candidate(plan: Plan) -> ms.MeasureCandidate:
    return ms.MeasureCandidate(Schedule(_carrying([plan.algorithm, plan.knobs])), [])


def _plan_in(module: tvm.IRModule) -> Plan:
    return Plan.of(*json.loads(module.attrs["carries"]))


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self) -> None:
        self.describe: Callable[[Plan], dict[str, float]] = lambda plan: {}
        self.columns: dict[str, int] = {}

    def extract_from(self, context: ms.TuneContext, candidates: list[ms.MeasureCandidate]) -> list[Any]:
        rows = np.zeros((len(candidates), 1, _FEATURES), np.float32)
        for row, candidate in zip(rows, candidates, strict=True):
            for name, value in self.describe(_plan_in(candidate.sch.mod)).items():
                row[0, self.columns.setdefault(name, len(self.columns) % _FEATURES)] = value
        return [tvm.runtime.tensor(row) for row in rows]


@derived_object
class _Strategy(ms.search_strategy.PySearchStrategy):
    """xgboost learns how far off the planner's prediction is, so that untrained it does no harm."""

    def __init__(self, trials: Trials, model: XGBModel) -> None:
        self.trials, self.space, self.model = trials, trials.space, model

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self.context = context

    def pre_tuning(self, max_trials: int, batch: int, spaces: Any, database: Any, cost_model: Any) -> None:
        pass

    def post_tuning(self) -> None:
        pass

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        if not (count := self.trials.next_batch_size()):
            return None
        tried, ranked = self.trials.tried, self.trials.ranked()
        first = [] if tried else [self.trials.incumbent]
        untried = [plan for plan in self.space.around(ranked[:2]) if plan not in tried]
        plans = list(dict.fromkeys([*ranked, *first, *untried[:_CONSIDERED]]))
        chosen = selection.choose(
            self._expected(plans),
            {plan: math.log(self.trials.timings[plan].cost) for plan in ranked},
            first,
            count,
            lambda plan: plan not in tried and self.space.suits(plan),
            self.space.leverage,
        )
        return [_candidate(plan) for plan in chosen] or None

    def _expected(self, plans: list[Plan]) -> dict[Plan, float]:
        scores = np.ones(len(plans))
        if self.model.data_size >= _WARM_UP_TRIALS:
            scores = self.model.predict(self.context, [_candidate(plan) for plan in plans]).clip(_LEAST_SCORE)
        return {
            plan: math.log(self.space.predicted(plan) / score) + _DEPARTURE_COST * self.space.departures(plan)
            for plan, score in zip(plans, scores, strict=True)
        }

    def notify_runner_results(self, candidates: list[ms.MeasureCandidate], results: list[Any]) -> None:
        timed = [
            (candidate, float(result.run_secs[0]) / self.space.predicted(_plan_in(candidate.sch.mod)))
            for candidate, result in zip(candidates, results, strict=True)
            if result.run_secs
        ]
        misses = [ms.runner.RunnerResult([miss], None) for _, miss in timed]
        self.model.update(self.context, [candidate for candidate, _ in timed], misses)


@derived_object
class _Builder(ms.builder.PyBuilder):
    def __init__(self, trials: Trials) -> None:
        self.trials = trials

    def build(self, inputs: list[ms.builder.BuilderInput]) -> list[ms.builder.BuilderResult]:
        libraries = self.trials.build([_plan_in(each.mod) for each in inputs])
        return [
            ms.builder.BuilderResult(*((str(path), None) if path else (None, "failed"))) for path in libraries
        ]


@derived_object
class _Runner(ms.runner.PyRunner):
    def __init__(self, trials: Trials) -> None:
        self.trials = trials

    def run(self, inputs: list[ms.runner.RunnerInput]) -> list[ms.runner.RunnerFuture]:
        timings = [self.trials.measure(Path(each.artifact_path)) for each in inputs]
        results = [
            ms.runner.RunnerResult(*(([each.cost], None) if each else (None, "failed"))) for each in timings
        ]
        return [ms.runner.RunnerFuture(lambda: True, lambda result=result: result) for result in results]
