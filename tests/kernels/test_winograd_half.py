"""Winograd on 16-bit integers keeps both promises, and ordinary data never needs the guard."""

from dataclasses import replace

import numpy as np
import pytest

from support import uneven
from support.convolutions import HOST, axis, conv, plan_of
from support.guarded import check, check_uneven, compiled, run_guarded, runnable_machines
from tvm_ops import reference
from tvm_ops.compiler.build import assembly
from tvm_ops.dispatch import compilation
from tvm_ops.dispatch.choice import choose_for
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.kernels.winograd_half.tiling import SOURCE_NORM, SPAN, WEIGHT_NORM
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import compiled_for, shared_plan
from tvm_ops.problem.conv import HALF_RMS_BOUND, in_precision
from tvm_ops.problem.fusion import Activation, Epilogue, Normalization, Part, Prologue
from tvm_ops.problem.plan import HALF_WINOGRAD, Plan

BIASED = Epilogue("float32")
LAYER = conv("forward", 64, 32, [axis(8), axis(11), axis(13)], epilogue=BIASED, precision="half")


def cube(channels, filters, edge=24, stride=1, contraction="forward", **fields):
    return conv(contraction, channels, filters, [axis(edge, 3, stride)] * 3, precision="half", **fields)


def shared_kernel(problem, machine):
    kind = class_of(problem)
    plan = Plan.of(HALF_WINOGRAD, ALGORITHMS[HALF_WINOGRAD].menu(kind, machine, 2)[0])
    return compiled_for(kind, plan, machine), plan, machine


@pytest.fixture(scope="module")
def code():
    general, plan, machine = shared_kernel(cube(64, 64, epilogue=BIASED), HOST)
    assert general.holds(LAYER)
    assert [plan.knobs[f"tile_{letter}"] for letter in "dhw"] == [4, 4, 4]
    return compiled(general, plan, machine)


def normal_inputs():
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(operand.shape) for operand in LAYER.inputs)
    return x, weight, bias * 0


def errors(code, *inputs):
    """The RMS error of each filter over its result's RMS, once both promises are seen to hold."""
    inputs = [array.astype(np.float32) for array in inputs]
    _, (got,) = run_guarded(code, LAYER, inputs, True, 2)
    (want,) = reference.evaluate(LAYER, inputs)
    assert uneven.share_of_bound(LAYER, inputs, got) <= 1
    assert np.linalg.norm(got - want) <= HALF_RMS_BOUND * np.linalg.norm(want)
    error, size = (np.sqrt(np.square(each).sum(axis=(0, 2, 3, 4))) for each in (got - want, want))
    return error / np.maximum(size, 1e-300)


def assert_quantized(found):
    """Sums by the definition would be far more exact, and several times as slow."""
    assert found.min() > 2e-6
    assert found.max() < HALF_RMS_BOUND


def spread(count):
    return np.random.default_rng(count).permutation(np.geomspace(1e-3, 1e3, count)).reshape(-1, 1, 1, 1)


@pytest.mark.parametrize("of_filters", [0, 1])
@pytest.mark.parametrize(("of_source", "of_weights"), [(0, 0), (1, 0), (0, 1), (1, -1), (1, 1)])
def test_channels_and_filters_may_differ_a_millionfold(code, of_source, of_weights, of_filters):
    x, weight, bias = normal_inputs()
    weight *= spread(64) ** of_weights * spread(32)[..., None] ** of_filters
    assert_quantized(errors(code, x * spread(64) ** of_source, weight, bias))


def test_a_small_filter_that_reads_only_the_small_channels_keeps_its_bound(code):
    x, weight, bias = normal_inputs()
    x[:, :40] *= 1e6
    weight[:16, :40] = 0
    weight[16:, 40:] *= 1e6
    errors(code, x, weight, bias)


@pytest.mark.parametrize(("source", "weights"), [(1e-12, 1), (1e7, 1e-12), (1e-6, 1e4)])
def test_the_sizes_of_activations_and_gradients_need_no_guard(code, source, weights):
    x, weight, bias = normal_inputs()
    assert_quantized(errors(code, x * source, weight * weights, bias))


@pytest.mark.parametrize(
    ("source", "weights"),
    [(5e37, 1e-3), (1e14, 1), (1e-19, 1), (1e-24, 1), (1e-30, 1e9), (1e-41, 1e9), (1e-9, 5e37), (1e9, 1e-41)],
)
def test_the_range_is_that_of_float32(code, source, weights):
    x, weight, bias = normal_inputs()
    errors(code, x * source, weight * weights, bias)


def test_dead_filters_and_channels_slow_no_others(code):
    x, weight, bias = normal_inputs()
    weight[0], weight[:, 5] = 0, 0
    weight[1] *= 1e-30
    weight[:, 6] *= 1e-30
    assert_quantized(errors(code, x, weight, bias)[1:])


def test_the_largest_sums_do_not_overflow(code):
    """A source that is parallel to the weights, at every point, makes Cauchy-Schwarz an equality."""
    x, weight, bias = normal_inputs()
    signs = np.sign(weight[0, :, :1, :1, :1])
    assert_quantized(errors(code, x[:, :1] * signs, weight[:, :1] * signs, bias))
    rounding = np.sqrt(SPAN) / 2
    assert (SOURCE_NORM + rounding) * (WEIGHT_NORM + rounding) < 2**31 * (1 - 1e-5)


def test_the_errors_of_equal_channels_do_not_add_up(code):
    x, weight, bias = normal_inputs()
    assert errors(code, x[:, :1].repeat(64, 1), weight[:, :1].repeat(64, 1), bias).max() < 2e-4


@pytest.mark.parametrize("offset", [3, 30, 1000])
def test_terms_that_cancel_keep_the_rms_bound(code, offset):
    x, weight, bias = normal_inputs()
    errors(code, x + offset, weight - weight.mean(axis=1, keepdims=True), bias)


@pytest.mark.parametrize("offset", [0, 100])
def test_a_nan_leaves_the_other_results_their_rms_bound(code, offset):
    x, weight, bias = (array.astype(np.float32) for array in normal_inputs())
    inputs = [x + offset, weight - weight.mean(axis=1, keepdims=True), bias]
    inputs[0][0, 0, 0, 0, 0] = np.nan
    _, (got,) = run_guarded(code, LAYER, inputs, True, 2)
    (want,) = reference.evaluate(LAYER, inputs)
    finite = np.isfinite(want)
    assert (np.isfinite(got) == finite).all()
    error = np.linalg.norm((got - want)[finite]) / np.linalg.norm(want[finite])
    assert error <= HALF_RMS_BOUND
    assert offset or error > 1e-4, "one NaN must not have the whole layer summed term by term"


def test_a_bias_that_cancels_the_sums_keeps_the_rms_bound(code):
    x, weight, _ = normal_inputs()
    weight -= weight.mean(axis=1, keepdims=True)
    weight[..., 1, 1, 1] += 0.5
    errors(code, x + 100, weight, -100 * weight.sum(axis=(1, 2, 3, 4)))


@pytest.mark.parametrize("edit", uneven.EDITS)
def test_each_result_answers_to_its_own_window(code, edit):
    for seed in range(3):
        check_uneven(code, LAYER, edit, seed)


def test_zeros_give_exactly_the_bias(code):
    x, weight, bias = reference.make_inputs(LAYER)
    x[..., 5:] = 0
    _, (got,) = run_guarded(code, LAYER, [x, weight, bias], True, 2)
    assert (got[..., 6:] == bias.reshape(-1, 1, 1, 1)).all()


def test_a_decoder_with_every_fusion():
    parts = (Part(32), Part(64, Normalization(64), Activation("leaky_relu", 0.01), (1, 2, 2)))
    fusions = {"prologue": Prologue(parts), "epilogue": Epilogue("float32", moment_groups=64)}
    general, plan, machine = shared_kernel(cube(96, 64, **fusions), list(runnable_machines().values())[-2])
    sized = replace(cube(96, 64, **fusions), axes=(axis(3), axis(6), axis(10)), batch=2)
    check(general, plan, machine, sizes=[sized], is_uneven=True)


def test_a_short_span_needs_no_guard():
    problem = conv("forward", 82, 20, [axis(1, 1), axis(9), axis(14)], "NCDHW", groups=2, precision="half")
    inputs = reference.make_inputs(problem)
    code = compiled(problem, plan_of(HALF_WINOGRAD, problem, tile_h=4, tile_w=4), HOST)
    (got,), (want,) = run_guarded(code, problem, inputs, True, 2)[1], reference.evaluate(problem, inputs)
    assert_quantized(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))


def test_a_phase_of_tiny_weights_keeps_the_bound_of_its_own_taps():
    problem = cube(64, 64, 6, stride=2, contraction="data")
    x, weight = reference.make_inputs(problem)
    weight[..., 1] *= 1e-6
    _, (got,) = run_guarded(compiled(*shared_kernel(problem, HOST)), problem, [x, weight], True, 2)
    assert uneven.share_of_bound(problem, [x, weight], got) <= 1


@pytest.mark.parametrize(("name", "instruction"), [("avx2_vnni", "vpdpwssd"), ("avx2", "vpmaddwd")])
def test_the_products_use_the_instruction_that_the_cpu_has(name, instruction):
    problem = conv("forward", 32, 16, [axis(1, 1), axis(1, 1), axis(40)], precision="half")
    assert instruction in assembly(*shared_kernel(problem, MACHINES[name]))


@pytest.mark.parametrize("name", ["avx512_vnni", "avx2_vnni", "avx2"])
@pytest.mark.parametrize(
    ("contraction", "stride"), [("forward", 1), ("forward", 2), ("data", 1), ("data", 2)]
)
def test_wide_layers_share_a_kernel_that_needs_no_search(name, contraction, stride):
    machine, found = MACHINES[name], set()
    for channels, filters in (64, 64), (128, 320), (256, 128):
        kind = class_of(cube(channels, filters, 32, stride, contraction))
        plan = shared_plan(kind, machine, 2)
        found.add((compiled_for(kind, plan, machine), plan))
    assert [plan.algorithm for _, plan in found] == [HALF_WINOGRAD]


@pytest.mark.parametrize("problem", [cube(16, 16), cube(1, 32)])
def test_a_layer_that_would_not_gain_has_the_kernel_of_single_precision(problem):
    machine = MACHINES["avx512_vnni"]
    choices = (choose_for(each, machine, 2, "auto") for each in (problem, in_precision(problem, "single")))
    assert len({compilation._plan_key(each.compiled_for, each.plan, machine) for each in choices}) == 1
