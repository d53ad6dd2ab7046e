"""The tuner, end to end on one small layer and with scripted machines."""

import dataclasses
import functools
import itertools
import json
import lzma
import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_ops
from tvm_ops import cli, reference
from tvm_ops.machine.detection import cpu_name, host_machine
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning import planner, records
from tvm_ops.planning.classes import class_of
from tvm_ops.problem.base import Problem
from tvm_ops.problem.plan import Plan
from tvm_ops.runtime.toolchain import build_library
from tvm_ops.tuning import (
    building,
    contention,
    learning,
    measurement_server,
    measurer,
    test_inputs,
)
from tvm_ops.tuning.budget_scheduler import PassProfile, divide_budget, headroom_of
from tvm_ops.tuning.learning import ResidualModel, pretrained
from tvm_ops.tuning.runner import CandidateError, LocalRunner
from tvm_ops.tuning.search import choose, search
from tvm_ops.tuning.space import SearchSpace
from tvm_ops.tuning.timing import time_interleaved
from tvm_ops.tuning.trials import SearchOptions, Trials
from tvm_ops.workloads.files import layers_of, to_text

LAYER = {
    "name": "small", "op": "conv3d", "in_channels": 16, "out_channels": 16, "size": 12, "kernel": 3,
    "padding": 1, "layout": "NDHWC", "passes": ["forward"],
}  # fmt: skip
PROBLEM = layers_of(LAYER)[0].problem("forward")


def test_a_tuned_plan_is_stored_used_and_not_tuned_twice(home, tmp_path, capsys):
    x, weight = np.ones((1, 12, 12, 12, 16), np.float32), np.ones((16, 16, 3, 3, 3), np.float32)

    def explain():
        return tvm_ops.explain("conv3d", x, weight, padding=1, layout="NDHWC", backend="tvm")

    assert "user record" not in explain().source
    (result,) = tvm_ops.tune([LAYER], trials=3, trial_log=tmp_path / "trials.jsonl")
    assert (result.trials, result.failures) == (3, ())
    assert result.before_seconds and result.after_seconds and result.dnnl_seconds
    assert "small forward NDHWC" in capsys.readouterr().out
    (record,) = records.read(records.user_file()).values()
    tried = {trial.plan for trial in records.read(tmp_path / "trials.jsonl").values()}
    assert record.problem == PROBLEM and record.plan in tried and len(tried) == 3
    assert "user record" in explain().source and explain().knobs == record.plan.knobs

    (resumed,) = tvm_ops.tune([LAYER | {"bias": True}], trials=3)
    assert resumed.trials == 0 and len(records.read(records.user_file())) == 1


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_ended_run_keeps_its_records_and_resumes(tmp_path, ending):
    pools = [
        {"op": "avg_pool3d", "in_channels": 8, "size": 8, "kernel": k, "passes": "forward"} for k in (2, 3)
    ]
    (tmp_path / "layers.json").write_text(to_text(layers_of(pools)))
    stored = tmp_path / "records.jsonl"
    command = [sys.executable, "-um", "tvm_ops.cli", "tune", tmp_path / "layers.json", "--trials", "1"]
    process = subprocess.Popen(
        [*command, "--no-dnnl", "--records", stored], stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )  # fmt: skip
    assert any("avg_pool3d" in line for line in process.stdout), process.stderr.read()
    process.send_signal(ending)
    errors = process.communicate(timeout=60)[1]  # returns only when its workers have ended too
    if ending == signal.SIGINT:
        assert process.returncode == 130 and "resume" in errors and "Traceback" not in errors
    assert len(records.read(stored)) == 1
    results = tvm_ops.tune(pools, trials=1, dnnl=False, records=stored, progress=False)
    assert [result.trials for result in results] == [0, 1] and len(records.read(stored)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds"),
        ({"budget": -1}, "budget"),
        ({"budget": math.inf}, "budget"),
        ({"trials": 0}, "trials"),
        ({"threads": -1}, "threads"),
        ({"layouts": "NCHDW"}, "layout"),
        ({"rpc": "127.0.0.1:9190"}, "key"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tvm_ops.tune([LAYER], **options)


def fake_kernel(folder, name, body):
    source = folder / f"{name}.c"
    source.write_text(
        "#include <unistd.h>\nvoid tvm_ops_measure(void) {} int tvm_ops_pack(void) { return 0; }\n"
        f"int tvm_ops_run(void *s, int n, long *e, float *x, float *w, float *y) {{ {body}; return 0; }}"
    )
    build_library([source], source.with_suffix(".so"))
    return str(source.with_suffix(".so"))


def test_a_crash_or_a_hang_costs_one_call(tmp_path):
    details = {"problem": PROBLEM.to_json(), "threads": 1}
    runner = LocalRunner()
    try:
        with pytest.raises(CandidateError, match="crashed"):
            runner.call("check", 60, [fake_kernel(tmp_path, "crash", "_exit(1)")], **details)
        with pytest.raises(CandidateError, match="not finished"):
            runner.call("check", 1, [fake_kernel(tmp_path, "hang", "sleep(600)")], **details)
        assert "unwritten" in runner.call("check", 60, [fake_kernel(tmp_path, "idle", "")], **details)
    finally:
        runner.close()


def test_the_check_passes_a_right_kernel_and_no_wrong_one(tmp_path):
    right = tmp_path / "right.so"
    assert (
        building.build(PROBLEM, planner.default_plan(PROBLEM, host_machine(), 2), host_machine(), right)
        is None
    )
    zeros = fake_kernel(tmp_path, "zeros", f"for (int at = 0; at < {PROBLEM.y.elements}; at++) y[at] = 0")
    assert measurement_server.check([str(right)], PROBLEM.to_json(), 2) is None
    assert "are off by" in measurement_server.check([zeros], PROBLEM.to_json(), 2)
    assert measurement_server.check([str(right), zeros], PROBLEM.to_json(), 2) is None


def test_a_baseline_shows_an_error_outside_the_sample():
    inputs = reference.make_inputs(PROBLEM)
    ((sampled, _),), right = reference.sample(PROBLEM, inputs), reference.evaluate(PROBLEM, inputs)
    wrong = right[0] + 1
    wrong[sampled] = right[0][sampled]
    assert test_inputs.TestInputs(PROBLEM).check([wrong]) is None
    assert "differs" in test_inputs.TestInputs(PROBLEM).check([wrong], right)


def test_a_layer_that_cannot_be_tuned_is_named_and_stops_no_other(tmp_path):
    pool = {"op": "avg_pool3d", "in_channels": 8, "size": 8, "kernel": 2, "passes": "forward"}
    layers = [pool | {"name": "impossible", "algorithm": "winograd"}, pool]
    with pytest.raises(RuntimeError, match=r"impossible.*winograd"):
        tvm_ops.tune(layers, trials=1, dnnl=False, records=tmp_path / "records.jsonl")
    assert len(records.read(tmp_path / "records.jsonl")) == 1


class FakeRunner:
    """A runner and builder in one, whose times are `speed(plan)` times the prediction."""

    def __init__(self, monkeypatch, folder, options, speed=lambda plan: 1.0, dnnl_seconds=None, isa=None):
        machine = MACHINES[isa] if isa else host_machine()
        self.space = SearchSpace(dataclasses.replace(PROBLEM, channels=64, filters=64), machine, 2, "auto")
        self.trials = Trials(self.space, self.space.default, options, self, folder)
        self.plans, self.speed, self.dnnl_seconds = {}, speed, dnnl_seconds
        self.wrong = self.crashing = self.unbuildable = lambda plan: False
        self.contended = lambda: False
        monkeypatch.setattr(building, "build", self.build)

    def build(self, problem, plan, machine, path):
        self.plans[str(path)] = plan
        return "it did not compile" if self.unbuildable(plan) else None

    def seconds(self, kernel):
        if kernel == measurement_server.DNNL:
            return self.dnnl_seconds
        if self.crashing(plan := self.plans[kernel]):
            raise CandidateError("it crashed")
        return self.speed(plan) * self.space.predicted(plan) / self.space.predicted(self.space.default)

    def call(self, function, timeout, kernels, **details):
        if function == "measure":
            return {
                "seconds": [[self.seconds(kernel), 0.0] for kernel in kernels],
                "contended": self.contended(),
            }
        if function == "check":
            return "wrong values" if self.wrong(self.plans.get(kernels[0], measurement_server.DNNL)) else None
        return self.dnnl_seconds is not None

    def tune(self):
        search(self.trials, ResidualModel())
        return self.trials.pick_winner(with_dnnl=True)


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_the_search_learns_what_the_prediction_missed(monkeypatch, tmp_path, isa):
    machine = FakeRunner(monkeypatch, tmp_path, SearchOptions(600, 24), isa=isa)
    space = machine.space
    distinct = space.without_duplicates(space.around([]), [space.default])
    nearby = [plan for plan in distinct if plan.algorithm == space.default.algorithm and space.suits(plan)]
    hidden = min(set(nearby[2].settings) - set(space.default.settings))
    machine.speed = lambda plan: 0.4 if hidden in plan.settings else 1.0
    assert hidden in machine.tune().plan.settings
    assert len(machine.trials.tried) == 24


@pytest.mark.parametrize(
    ("source", "factor"), [("this run", 1.5), ("this run", 0.7), ("shipped trials", 1.5), ("the cache", 1.5)]
)
def test_xgboost_carries_what_it_learnt_to_another_layer(home, tmp_path, monkeypatch, source, factor):
    """The cost model is right but for one thing: prefetching multiplies the time by `factor`."""

    def pairs(channels, edge):
        layer = LAYER | {"in_channels": channels, "out_channels": channels, "size": edge}
        space = SearchSpace(layers_of(layer)[0].problem("forward"), host_machine(), 2, "winograd")
        knobs = [plan.knobs for plan in space.around([]) if plan.algorithm == "winograd"][:20]
        return space, [Plan.of("winograd", each | {"prefetched": on}) for each in knobs for on in (0, 1)]

    trials = [
        records.Record(
            space.problem,
            cpu_name(),
            space.machine.name,
            2,
            plan,
            1e-9 * space.predicted(plan) * factor ** plan.knobs["prefetched"],
        )
        for space, plans in (pairs(16, 20), pairs(64, 12))
        for plan in plans
    ]
    (tmp_path / "trials").write_bytes(lzma.compress("\n".join(each.to_line() for each in trials).encode()))
    monkeypatch.setattr(learning, "trials_file", lambda isa: tmp_path / "trials")
    model = ResidualModel().learn(trials) if source == "this run" else pretrained("avx2", cpu_name())
    if source == "the cache":
        monkeypatch.delattr(learning, "shipped_trials")
        model = pretrained("avx2", cpu_name())
    other, plans = pairs(32, 28)
    alone, corrected = (
        each.expected(other.problem, other.machine, 2, plans) for each in (ResidualModel(), model)
    )
    off, on = np.exp([corrected[plan] - alone[plan] for plan in plans]).reshape(-1, 2).T
    assert len(on) == 20
    np.testing.assert_allclose(on / off, factor, rtol=0.05)


def test_a_budget_goes_to_the_passes_that_hold_the_time():
    profiles = [PassProfile(seconds, overhead=2) for seconds in (0.4, 0.1, 0.1, 0.0001)]
    first, second, third, least = divide_budget(profiles, 60)
    assert first > second == third > least == 0 and first + second + third + 3 * 2 == pytest.approx(60)
    assert divide_budget(profiles, 5) == [3, 0, 0, 0] and divide_budget(profiles, 1) == [0] * 4


def test_of_two_passes_that_take_as_long_the_one_with_short_edges_gets_more_of_a_budget():
    layer = {"op": "conv3d", "in_channels": 8, "out_channels": 8, "kernel": 3, "padding": 1}
    small, large = (each.problem("forward") for each in layers_of([layer | {"size": n} for n in (4, 64)]))
    kernels = [(small, class_of(small)), (large, class_of(large)), (small, small)]
    shares = divide_budget([PassProfile(0.01, 2, headroom_of(*kernel)) for kernel in kernels], 60)
    assert shares[0] > shares[1] > shares[2] > 0


def test_a_budget_counts_each_call_and_ends_with_the_networks_time(tmp_path, monkeypatch, capsys):
    pools = [
        {"name": f"pool{k}", "op": "avg_pool3d", "in_channels": 8, "size": 8, "kernel": k} for k in (2, 3)
    ]
    seconds = {
        layer.problem("forward"): each for layer, each in zip(layers_of(pools), (1e-7, 0.01), strict=True)
    }

    def call(runner, function, timeout, kernels, **details):
        if function != "measure":
            return measurement_server.serve(function, kernels, details)
        return {
            "seconds": [[seconds[Problem.from_json(details["problem"])], 0]] * len(kernels),
            "contended": False,
        }

    monkeypatch.setattr(LocalRunner, "call", call)
    (tmp_path / "layers.json").write_text(json.dumps([*pools, pools[1], pools[1]]))
    options = ["--passes", "forward", "--trials", "1", "--no-dnnl", "--records", f"{tmp_path}/records"]
    assert cli.main(["tune", f"{tmp_path}/layers.json", "--budget", "300", *options]) == 0
    printed = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in printed[1:3]] == ["pool3", "pool2"]
    assert printed[-1] == "All passes: 30.00 ms before, 30.00 ms after (1.00x)."


def test_a_spent_budget_still_times_the_incumbent_and_no_second_batch(monkeypatch, tmp_path):
    machine = FakeRunner(monkeypatch, tmp_path, SearchOptions(0, None))
    assert machine.tune().plan == machine.space.default
    assert 2 <= len(machine.trials.tried) <= 8


@pytest.mark.parametrize("fault", ["wrong", "crashing", "unbuildable"])
def test_a_faulty_candidate_never_wins(monkeypatch, tmp_path, fault):
    machine = FakeRunner(monkeypatch, tmp_path, SearchOptions(600, 4))
    default = machine.space.default
    machine.speed = lambda plan: 1.0 if plan == default else 0.1
    setattr(machine, fault, lambda plan: plan != default)
    assert machine.tune().plan == default and len(machine.trials.failures) == 3
    setattr(machine := FakeRunner(monkeypatch, tmp_path, SearchOptions(600, 2)), fault, lambda plan: True)
    assert machine.tune() is None


@pytest.mark.parametrize(
    ("seconds", "right", "wins"), [(0.5, True, True), (0.5, False, False), (2, True, False)]
)
def test_onednn_wins_only_if_faster_and_right(monkeypatch, tmp_path, seconds, right, wins):
    machine = FakeRunner(monkeypatch, tmp_path, SearchOptions(600, 2), dnnl_seconds=seconds)
    machine.wrong = lambda plan: plan == measurement_server.DNNL and not right
    winner = machine.tune()
    assert (winner.dnnl_wins, winner.dnnl.seconds, winner.plan) == (wins, seconds, machine.space.default)


def test_the_time_before_is_that_of_the_kernel_that_calls_ran(monkeypatch, tmp_path):
    machine = FakeRunner(monkeypatch, tmp_path, SearchOptions(600, 1))
    search(machine.trials, ResidualModel())
    machine.plans["class.so"], seconds = machine.space.default, machine.seconds
    machine.seconds = lambda kernel: seconds(kernel) * (1.25 if kernel == "class.so" else 1)
    assert machine.trials.pick_winner(False, Path("class.so")).before.seconds == 1.25


@pytest.fixture
def rejects_busy_timings(monkeypatch):
    """The tuner as users have it, but with no pauses. Other tests must pass on a busy machine."""
    monkeypatch.delenv(measurer.WHEN_BUSY)
    monkeypatch.setattr(measurer, "_PAUSE_SECONDS", 0)


@pytest.mark.parametrize(
    ("waited", "others", "contended"),
    [(0.02, 0.05, False), (0.9, 0.05, False), (0.02, 6, False), (0.6, 0.7, True)],
)
def test_contention_is_others_running_while_we_wait(tmp_path, monkeypatch, waited, others, contended):
    readings = [contention.Clocks(51, 7 + waited, 20 + others), contention.Clocks(50, 7, 20)]
    monkeypatch.setattr(contention, "read_clocks", readings.pop)
    found = measurement_server.measure([fake_kernel(tmp_path, "idle", "")], PROBLEM.to_json(), 2, 0, 1, False)
    assert found["contended"] == contended


def test_a_contended_timing_is_taken_again(monkeypatch, tmp_path, rejects_busy_timings):
    machine, spells = FakeRunner(monkeypatch, tmp_path, SearchOptions(600, 2)), [False] * 9 + [True] * 2
    machine.contended, machine.speed = spells.pop, lambda plan: 3000.0 if spells[-1] else 1.0
    machine.trials.run([machine.space.default])
    assert machine.trials.timings[machine.space.default].seconds == 1.0


@pytest.mark.parametrize(
    ("calm_timings", "budget"),
    [(0, []), (1, []), (0, ["--budget", "300"])],
    ids=["from the start", "in picking the winner", "in profiling"],
)
def test_a_busy_machine_is_reported_and_stores_nothing(
    tmp_path, monkeypatch, capsys, rejects_busy_timings, calm_timings, budget
):
    timings = []

    def call(runner, function, timeout, kernels, **details):
        if function != "measure":
            return measurement_server.serve(function, kernels, details)
        timings.append(kernels)
        return {"seconds": [[1.0, 0.0]] * len(kernels), "contended": len(timings) > calm_timings}

    monkeypatch.setattr(LocalRunner, "call", call)
    (tmp_path / "layers.json").write_text(json.dumps([LAYER]))
    files = ["--records", f"{tmp_path}/records", "--trial-log", f"{tmp_path}/trials", *budget]
    assert cli.main(["tune", f"{tmp_path}/layers.json", "--trials", "2", "--no-dnnl", *files]) == 1
    printed = capsys.readouterr()
    assert "the machine was busy" in printed.out and "mean speed-up" not in printed.out
    assert "too busy to time 1 of 1 passes" in printed.err
    assert (tmp_path / "records").read_text() == (tmp_path / "trials").read_text() == ""


def test_a_pass_that_fails_to_build_on_a_busy_machine_is_reported_once(monkeypatch, tmp_path, capsys):
    def busy(*arguments):
        raise measurer.MachineBusy

    monkeypatch.setattr(measurer.Measurer, "time", busy)
    monkeypatch.setattr(LocalRunner, "call", lambda *arguments: measurement_server.describe([]))
    monkeypatch.setattr(building, "build_all", lambda *arguments: [tmp_path / "built.so", "no such luck"])
    with pytest.warns(RuntimeWarning, match="1 of 2 passes"), pytest.raises(RuntimeError, match="such luck"):
        tvm_ops.tune([LAYER, LAYER | {"name": "less", "size": 8}], budget=300, records=tmp_path / "records")
    assert capsys.readouterr().out.count("less forward") == 1


def test_one_lucky_turn_or_a_slow_spell_does_not_decide_a_comparison():
    now, turns = [0.0], itertools.count()

    def call(seconds):
        turn = next(turns)
        now[0] += seconds * (0.5 if turn == 13 else 3 if 3 <= turn < 8 else 1)

    calls = [functools.partial(call, seconds) for seconds in (1.0, 1.1, 1.3)]
    found = time_interleaved(calls, 0, 9, lambda: now[0], drop_slow=True)
    assert [each / found[0] for each in found] == pytest.approx([1.0, 1.1, 1.3])


def test_a_close_rival_algorithm_is_tried_before_a_near_copy():
    best, copy, rival, hopeless = (
        Plan.of(name, {"tile": tile}) for name, tile in zip("aabc", (1, 2, 1, 1), strict=True)
    )
    expected = {best: 0.0, copy: math.log(1.02), rival: math.log(1.2), hopeless: math.log(2.5)}
    assert choose(expected, {}, [best], 3, lambda plan: True, lambda *knob: 0.1) == [
        best,
        rival,
        copy,
    ]
