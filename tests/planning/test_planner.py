import numpy as np
import pytest

from support.convolutions import CONTRACTIONS, axis, conv
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.table import ISAS, MACHINES
from tvm_ops.planning import planner
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.knob_search import KnobSearch
from tvm_ops.planning.records import Record
from tvm_ops.planning.weights import SETS, select, weights_for
from tvm_ops.problem.base import Axis
from tvm_ops.problem.plan import Plan
from tvm_ops.tuning.fit import all_shipped_trials, fit, samples_by_set, samples_of

AVX2 = MACHINES["avx2"]


def tasks(problem, plan):
    return ALGORITHMS[plan.algorithm].estimate(problem, AVX2, plan.knobs).tasks


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("contraction", CONTRACTIONS)
def test_a_dense_layer_gets_winograd_and_a_pointwise_one_does_not(contraction, isa):
    dense, pointwise = (conv(contraction, 48, 80, [axis(30, kernel)] * 3) for kernel in (3, 1))
    assert planner.default_plan(dense, MACHINES[isa], 2).algorithm == "winograd"
    assert planner.default_plan(pointwise, MACHINES[isa], 2).algorithm.startswith("direct")
    with pytest.raises(ValueError, match="windows do not overlap"):
        planner.default_plan(pointwise, MACHINES[isa], 2, "winograd")


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize("contraction", CONTRACTIONS)
def test_narrow_groups_go_in_strips(contraction, isa):
    grouped = conv(contraction, 128, 128, [axis(24)] * 3, groups=32)
    assert planner.default_plan(grouped, MACHINES[isa], 2).algorithm == "depthwise_strips"


def test_avx2_charges_for_streaming_a_result_that_l3_holds():
    """Whether it still pays is for the weights to say: the shipped trials of unet.head's gradient gain."""
    small, held, large = (conv("data", 32, 3, [axis(edge, 1)] * 3) for edge in (30, 60, 128))
    knobs = planner.default_plan(large, AVX2, 2).knobs
    assert (planner.default_plan(small, AVX2, 2).knobs["streamed"], knobs["streamed"]) == (0, 1)
    charged = ["evicted" in ALGORITHMS["direct"].estimate(each, AVX2, knobs).cycles for each in (held, large)]
    assert charged == [True, False]


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_a_long_strided_stem_takes_its_phases_as_channels(isa):
    stem = conv("forward", 1, 32, [Axis(150, 75, kernel=7, stride=2, before=3)] * 3)
    assert planner.default_plan(stem, MACHINES[isa], 2).algorithm == "winograd_phases"


@pytest.mark.parametrize("contraction", CONTRACTIONS)
@pytest.mark.parametrize(("channels", "groups", "kernel"), [(32, 1, 3), (32, 32, 3), (32, 1, 1)])
def test_batch_one_keeps_64_cores_busy(contraction, channels, groups, kernel):
    problem = conv(contraction, channels, channels, [axis(64, kernel)] * 3, groups=groups)
    assert planner.busiest_share(tasks(problem, planner.default_plan(problem, AVX2, 64)), 64) < 1.3 / 64


def test_a_plan_made_for_two_cores_does_not_cap_64():
    problem = conv("weights", 32, 32, [axis(64)] * 3)
    plan = planner.default_plan(problem, AVX2, 2)
    assert planner.suits(problem, plan, AVX2, 2)
    assert not planner.suits(problem, plan, AVX2, 64)


@pytest.mark.parametrize("contraction", ["forward", "weights"])
def test_a_plan_tuned_on_two_cores_is_cut_finer_for_32(contraction):
    problem = conv(contraction, 128, 128, [axis(20)] * 3)
    tuned = planner.default_plan(problem, AVX2, 2)
    guided = planner.guided_plan(problem, tuned, AVX2, 32, "auto")
    before, after = (planner.busiest_share(tasks(problem, plan), 32) for plan in (tuned, guided))
    assert guided.algorithm == tuned.algorithm and after < 1.3 / 32 < before


@pytest.mark.parametrize(
    ("layout", "kernel", "groups"), [("NDHWC", 3, 1), ("NCDHW", 3, 1), ("NDHWC", 1, 1), ("NDHWC", 3, 64)]
)
def test_the_tuner_starts_from_the_plan_of_a_menu(layout, kernel, groups):
    problem, machine = (
        conv("forward", 64, 64, [axis(24, kernel)] * 3, layout, groups=groups),
        MACHINES["avx512"],
    )
    offered = planner.shared_plan(class_of(problem), machine, 2)
    start = planner.guided_plan(problem, offered, machine, 2, "auto")
    assert start.algorithm == offered.algorithm and planner.suits(problem, start, machine, 2)
    kept = ("rows", "columns", "positions", "prefetched", "reordered")
    assert [start.knobs.get(knob) for knob in kept] == [offered.knobs.get(knob) for knob in kept]


def test_intel_has_its_own_weights_and_a_set_without_trials_takes_the_nearest():
    assert weights_for("avx512", "Intel(R) Xeon(R)") is SETS["avx512 intel"]
    assert weights_for("avx512", "AMD EPYC") is weights_for("avx512", "x86_64") is SETS["avx512"]
    assert weights_for("avx2", "Intel(R) Core") is weights_for("generic", "Intel(R) Atom") is SETS["avx2"]


def test_the_shipped_weights_are_what_the_shipped_trials_give():
    """After a change to an algorithm's estimate, run `tvm-ops bench fit`."""
    sets = {}
    for name, samples in samples_by_set(all_shipped_trials()).items():
        sets[name] = fit(samples, select(sets, name))
    assert sets.keys() == SETS.keys()
    for name, weights in sets.items():  # the last of three digits may depend on NumPy's BLAS
        assert SETS[name] == {model: pytest.approx(each, rel=0.011) for model, each in weights.items()}


def test_the_fit_finds_a_cause_that_costs_more_than_the_model_says():
    trials, random = [], np.random.default_rng(0)
    for channels in (8, 16, 32, 64):
        problem = conv("forward", channels, 32, [axis(24)] * 3)
        choices = ALGORITHMS["direct"].choices(problem, AVX2, 2)
        for _ in range(60):
            plan = Plan.of("direct", {knob: int(random.choice(values)) for knob, values in choices.items()})
            if estimate := ALGORITHMS["direct"].estimate(problem, AVX2, plan.knobs):
                cycles = sum(estimate.cycles.values()) + 2 * estimate.cycles["stalls"]
                seconds = cycles * planner.busiest_share(estimate.tasks, 2) / 3e9
                trials.append(Record(problem, "a CPU", "avx2", 2, plan, seconds))
    weights = fit(samples_of(trials), {})
    assert weights["direct"]["stalls"] / weights["direct"]["fma"] == pytest.approx(3, rel=0.15)


def test_the_search_finds_knobs_that_only_pay_together():
    def cycles(plan):
        tile, block = plan.knobs["tile"], plan.knobs["block"]
        return 1 / tile + 10 * abs(tile + block - 8)

    choices = {"tile": (3, 1, 2, 4, 5, 6), "block": (5, 2, 3, 4, 6, 7), "idle": (2, 1, 3), "timed": (9, 1)}
    search = KnobSearch("any", choices, ["timed"], cycles)
    stuck, _ = search.rough()
    assert stuck.knobs["tile"] == 3
    assert search.bred([stuck]).knobs == {"tile": 6, "block": 2, "idle": 2, "timed": 9}
