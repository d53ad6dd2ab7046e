"""The convolution algorithms by themselves: each plan against the float64 reference."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.convolutions import CONTRACTIONS, HOST, axis, conv, plan_of
from support.guarded import check, compiled, run_guarded, runnable_machines
from tvm_ops import reference
from tvm_ops.compiler.build import assembly
from tvm_ops.kernels.conv.geometry import Sweep
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.kernels.winograd.transforms import transform_of
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.planner import default_plan
from tvm_ops.problem.fusion import Activation, Epilogue

LOOP = r"^(\.LBB\w+):\n((?:\s.*\n|\.L(?!BB).*\n)*?)\tj\w+\t\1\n"  # of one block, in assembly


def run(problem, plan, inputs, machine=HOST):
    status, (result,) = run_guarded(compiled(problem, plan, machine), problem, inputs, True, 2)
    return status, result


def definition(window, transposed):
    """Which (source, tap, target) triples one axis multiplies."""
    triples = {
        (out * window.stride + tap * window.dilation - window.before, tap, out)
        for out in range(window.out)
        for tap in range(window.kernel)
    }
    inside = {triple for triple in triples if 0 <= triple[0] < window.size}
    return {triple[::-1] for triple in inside} if transposed else inside


windows = st.builds(
    axis, st.integers(20, 30), st.integers(1, 7), st.integers(1, 4), st.integers(1, 3), st.integers(0, 4)
)


@given(windows, st.booleans())
@settings(max_examples=200)
def test_the_phases_of_a_sweep_hold_every_term_once(window, transposed):
    sweep = Sweep(window, transposed)
    terms = [
        (position * sweep.step + sweep.first(phase) + j * sweep.spacing, sweep.tap(phase, j), target)
        for position in range(sweep.positions)
        for phase in range(sweep.phases)
        for j in sweep.taps_of(phase)
        if (target := position * sweep.phases + phase) < sweep.target
    ]
    assert sorted(term for term in terms if 0 <= term[0] < sweep.source) == sorted(
        definition(window, transposed)
    )


@given(windows.filter(lambda w: 1 in (w.stride, w.dilation)), st.booleans(), st.integers(1, 6), st.booleans())
@settings(max_examples=200)
def test_winograds_matrices_multiply_what_the_definition_does(window, transposed, tile, even):
    sweep = Sweep(window, transposed)
    transform = transform_of(sweep, tile, even)
    if transform is None:
        assert tile > 1
        return
    found = np.einsum("op,pt,pc->cto", transform.a.repeat(transform.folds, 1), transform.g, transform.b)
    wanted = np.zeros_like(found)
    for (cell, tap, output), _ in np.ndenumerate(wanted):
        source, target = transform.first + cell * transform.spread, output * transform.spread
        x, y = (target, source) if transposed else (source, target)
        wanted[cell, tap, output] = x == y * window.stride + tap * window.dilation - window.before
    np.testing.assert_allclose(found, wanted, atol=1e-12)
    assert wanted.sum() == tile * window.kernel


WINOGRAD_KINDS = {
    "cube": (19, 35, [axis(9), axis(10), axis(13)]),
    "plane": (8, 24, [axis(3, 1), axis(11), axis(14)]),
    "time": (20, 8, [axis(9), axis(4, 1), axis(5, 1)]),
    "five": (6, 16, [axis(7, 5), axis(8, 5), axis(9, 5)]),
    "dilated": (9, 9, [axis(9, dilation=2), axis(7), axis(21, dilation=3)]),
    "strided": (8, 17, [axis(10, 4, 2, before=1), axis(11, 3, 2), axis(19, 7, 2)]),
}


@pytest.mark.parametrize("contraction", CONTRACTIONS)
@pytest.mark.parametrize("kind", WINOGRAD_KINDS)
def test_winograd_on_each_kind_of_layer(kind, contraction):
    turn = list(WINOGRAD_KINDS).index(kind) + CONTRACTIONS.index(contraction)
    problem = conv(contraction, *WINOGRAD_KINDS[kind], ("NDHWC", "NCDHW")[turn % 2], batch=2)
    plan = plan_of("winograd", problem)
    assert max(plan.knobs[name] for name in ("tile_d", "tile_h", "tile_w")) > 1
    check(problem, plan, HOST)


@pytest.mark.parametrize(
    ("contraction", "channels", "filters", "stride"),
    [("forward", 5, 16, 1), ("forward", 40, 8, 1), ("forward", 8, 16, 2), ("data", 16, 8, 2)],
)
def test_products_written_over_their_source_spoil_none_that_is_unread(contraction, channels, filters, stride):
    problem = conv(contraction, channels, filters, [axis(9, 3, stride)] * 3)
    plan = plan_of("winograd", problem, rows=4, columns=2, pass_tiles=2, filter_tasks=1)
    assert ALGORITHMS["winograd"].build(problem, HOST, plan.knobs).run[0].overlay
    check(problem, plan, HOST)


@pytest.mark.parametrize("contraction", ["forward", "weights"])
def test_the_least_exact_plan_allowed_keeps_the_promise(contraction):
    problem = conv(contraction, 64, 16, [axis(18)] * 3)
    allowed = [
        plan
        for tiles in ((6, 6, 6), (4, 6, 6), (4, 4, 6), (4, 4, 4))
        if ALGORITHMS["winograd"].estimate(
            problem,
            HOST,
            (
                plan := plan_of(
                    "winograd", problem, **dict(zip(("tile_d", "tile_h", "tile_w"), tiles, strict=True))
                )
            ).knobs,
        )
    ]
    assert len(allowed) > 1
    check(problem, allowed[0], HOST)


@pytest.mark.parametrize(
    ("name", "problem", "knobs"),
    [
        ("direct", conv("weights", 24, 3, [axis(5), axis(6, 2), axis(7, 1)]), {"swapped": 1, "staged": 0}),
        (
            "direct",
            conv(
                "data",
                3,
                20,
                [axis(4, 2, 2, before=0), *[axis(32, 16, 16, before=0)] * 2],
                "NCDHW",
                epilogue=Epilogue("float32"),
            ),
            {},
        ),
        (
            "direct",
            conv("data", 3, 20, [axis(4, 2, 2, before=0)] * 3, epilogue=Epilogue("float32")),
            {"staged": 0},
        ),
        ("direct", conv("forward", 1, 32, [axis(6)] * 3), {"streamed": 1, "unrolled": 2}),
        ("direct", conv("forward", 4, 8, [axis(20, dilation=8)] * 3), {"block_d": 2, "block_h": 3}),
        ("direct_rows", conv("data", 1, 9, [axis(8, 4, 2, before=1)] * 2 + [axis(38, 4, 2, before=1)]), {}),
        ("depthwise", conv("forward", 54, 54, [axis(5)] * 3, groups=54), {}),
        ("depthwise", conv("weights", 20, 20, [axis(5)] * 3, groups=5), {}),
        ("depthwise_strips", conv("forward", 22, 22, [axis(5)] * 3, groups=22), {"lines": 2, "positions": 2}),
        ("depthwise_strips", conv("data", 20, 20, [axis(7, 3, 2)] * 3, groups=10), {}),
    ],
)
def test_direct_kernels_are_exact_on_small_integers(name, problem, knobs):
    inputs = reference.make_inputs(problem, small_integers=True)
    reference.assert_matches(
        problem, inputs, [run(problem, plan_of(name, problem, **knobs), inputs)[1]], exact=True
    )


@pytest.mark.parametrize("contraction", ["forward", "weights"])
def test_the_zeros_beyond_a_strips_row_meet_no_infinity(contraction):
    problem = conv(contraction, 6, 6, [axis(3), axis(4), axis(5)], groups=3)
    kernel, inputs = (
        compiled(problem, plan_of("depthwise_strips", problem), HOST),
        reference.make_inputs(problem),
    )
    status, outputs = run_guarded(kernel, problem, inputs, True, 2)
    assert status == 0
    reference.assert_matches(problem, inputs, outputs)
    inputs[1][0, 0, 0, 0, 0] = np.inf
    reference.assert_matches(problem, inputs, run_guarded(kernel, problem, inputs, True, 2)[1])


def test_a_weight_gradient_adds_its_rounds_in_float64():
    problem = conv("weights", 1, 4, [axis(64, 1), axis(64, 1), axis(64)])
    plan = plan_of("direct", problem, parts=1, block_d=1, block_h=1, block_w=8)
    inputs = [np.full(operand.shape, 0.1, np.float32) for operand in problem.inputs]
    assert run(problem, plan, inputs)[1][0, 0, 0, 0, 1] == pytest.approx(64**3 * 0.01, rel=2e-6)


@pytest.mark.parametrize("isa", [isa for isa in ("avx512", "avx2") if isa in runnable_machines()])
@pytest.mark.parametrize(
    ("name", "knobs"),
    [("direct", {"block_d": 1, "block_h": 1, "block_w": 2, "swapped": 0}), ("winograd", {"block_tiles": 8})],
)
def test_a_weight_gradient_of_several_rounds_is_written_in_runs_of_taps(isa, name, knobs):
    """Its filters end within a vector, and its 27 taps within another."""
    problem, machine = conv("weights", 5, 19, [axis(16), axis(18), axis(20)]), runnable_machines()[isa]
    knobs |= dict.fromkeys(("tile_d", "tile_h", "tile_w"), 2) if name == "winograd" else {}
    check(problem, plan_of(name, problem, machine, parts=1, **knobs), machine)


@pytest.mark.parametrize(
    ("name", "channels", "filters", "weight_layout"),
    [
        ("direct", 20, 1, "OIDHW"),
        ("direct_rows", 2, 1, "OIDHW"),
        ("direct", 5, 3, "IODHW"),
        ("direct", 3, 5, "ODHWI"),
    ],
)
def test_a_swapped_weight_gradient_merges_its_parts_with_the_taps_in_order(
    name, channels, filters, weight_layout
):
    """In the first three, the weights of each channel are one run of memory."""
    problem = conv(
        "weights", channels, filters, [axis(4), axis(5), axis(18)], "NCDHW", weight_layout=weight_layout
    )
    check(problem, plan_of(name, problem, swapped=1, parts=2, block_d=1, block_h=5), HOST)


def with_instructions_of(name):
    """A machine whose kernels are written for `name`, and compiled to what this CPU has."""
    return runnable_machines().get(name) or replace(MACHINES[name], llvm_cpu=HOST.llvm_cpu, llvm_features=())


@pytest.mark.parametrize("source", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("name", "machine", "channels", "tiles"),
    [
        ("direct", HOST.name, 35, ()),
        ("direct", "avx512_vnni", 35, ()),
        ("winograd", HOST.name, 35, (2, 2, 2)),
        ("winograd", HOST.name, 76, (2, 2, 4)),
        ("winograd", HOST.name, 304, (2, 3, 3)),
    ],
)
def test_integer_sums_are_exact_at_the_extremes(name, machine, channels, tiles, source):
    """The larger tiles have as many channels as they may."""
    problem = conv(
        "forward", channels, 17, [axis(6)] * 3, x_dtype=source, y_dtype="int32", weight_dtype="int8"
    )
    machine, random = with_instructions_of(machine), np.random.default_rng(0)
    plan = plan_of(name, problem, machine, **dict(zip(("tile_d", "tile_h", "tile_w"), tiles, strict=False)))
    assert ALGORITHMS[name].estimate(problem, machine, plan.knobs)
    kernel = compiled(problem, plan, machine)
    extremes = [(np.iinfo(each.dtype).min, np.iinfo(each.dtype).max) for each in problem.inputs]
    for values in (extremes, [extremes[0][1:], extremes[1][:1]]):
        inputs = [
            random.choice(np.array(some, each.dtype), each.shape)
            for some, each in zip(values, problem.inputs, strict=True)
        ]
        np.testing.assert_array_equal(
            run_guarded(kernel, problem, inputs, True, 2)[1][0], reference.evaluate(problem, inputs)[0]
        )


BFLOAT16 = {"x_dtype": "bfloat16", "y_dtype": "float32", "weight_dtype": "bfloat16"}
BYTES = {"x_dtype": "uint8", "y_dtype": "int32", "weight_dtype": "int8"}


def test_an_activation_of_a_named_value_is_rounded_to_bfloat16():
    types = dict.fromkeys(("x_dtype", "y_dtype", "weight_dtype"), "bfloat16")
    ending = Epilogue(activation=Activation.of_slope(0.25))
    problem = conv("forward", 4, 1, [axis(5), axis(4), axis(1)], epilogue=ending, **types)
    problem = replace(problem, y_layout="NCDHW")
    check(problem, plan_of("winograd_phases", problem, columns=4, tile_d=2, tile_h=4, tile_w=1), HOST)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gelu_keeps_float32s_precision_and_ends_in_zero(dtype):
    x = np.concatenate([np.linspace(-16, 16, 4001), [-3e38, -1e9, 1e9, 3e38, np.inf, np.nan]]).astype(dtype)
    problem = replace(
        conv("forward", 1, 1, [axis(1, 1), axis(1, 1), axis(len(x), 1)], "NCDHW"),
        epilogue=Epilogue(activation=Activation("gelu")), x_dtype=dtype, y_dtype=dtype, weight_dtype=dtype,
    )  # fmt: skip
    inputs = [x.reshape(problem.x.shape), np.ones(problem.weight.shape, dtype)]
    result = run(problem, plan_of("direct_rows", problem), inputs)[1].ravel()
    exact = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(result, exact, rtol=3e-7, atol=3e-7)
    assert not result[x <= -13].any()


def test_paired_bfloat16_channels():
    problem, machine = conv("forward", 7, 20, [axis(5)] * 3, **BFLOAT16), with_instructions_of("avx512_bf16")
    check(problem, plan_of("direct", problem, machine, paired=1), machine)


@pytest.mark.parametrize(
    ("machine", "name", "contraction", "types", "instruction"),
    [
        ("avx512", "winograd", "forward", {}, r"vfmadd\w+ps.*zmm"),
        ("avx512", "winograd", "weights", {}, r"vfmadd\w+ps.*zmm"),
        ("avx2", "winograd", "forward", {}, r"vfmadd\w+ps.*ymm"),
        ("avx2", "direct", "forward", BYTES, r"vpmaddwd.*ymm"),
        ("avx2_vnni", "direct", "forward", BYTES, r"vpdpbusd.*ymm"),
        ("avx512_vnni", "direct", "forward", BYTES, r"vpdpbusd.*zmm"),
        ("avx512_bf16", "direct", "forward", BFLOAT16, r"vdpbf16ps.*zmm"),
    ],
)
def test_the_sum_keeps_a_whole_tile_in_wide_registers(machine, name, contraction, types, instruction):
    problem, machine = conv(contraction, 64, 64, [axis(16)] * 3, **types), MACHINES[machine]
    plan = plan_of(name, problem, machine, **({"paired": 1} if types is BFLOAT16 else {}))
    loops = re.findall(LOOP, assembly(problem, plan, machine), re.M)
    tile = plan.knobs["rows"] * plan.knobs["columns"]
    sums = [body for _, body in loops if len(re.findall(instruction, body)) == tile]
    assert tile >= machine.registers // 2
    assert any(not re.search(r"mm\d+, .*\(%rsp\)", body) for body in sums)


POINTWISE, TILING = [axis(9, 1)] * 3, [axis(4, 2, 2, before=0)] * 2 + [axis(26, 2, 2, before=0)]


@pytest.mark.parametrize(
    ("axes", "layout", "prefetched"),
    [(POINTWISE, "NDHWC", 2), ([axis(4), axis(9, 3, 2), axis(7)], "NCDHW", 1)],
)
def test_paired_bfloat16_positions(axes, layout, prefetched):
    problem = conv("weights", 7, 20, axes, layout, 2, x_dtype="bfloat16", y_dtype="bfloat16")
    machine, knobs = with_instructions_of("avx512_bf16"), {"block_h": 1, "prefetched": prefetched}
    check(problem, plan_of("direct", problem, machine, paired=1, **knobs), machine)


@pytest.mark.parametrize(
    ("problem", "knobs"),
    [
        (conv("forward", 24, 40, POINTWISE), {"rows": 4, "block_w": 24, "staged": 0}),
        (conv("data", 16, 32, TILING), {"rows": 4, "block_w": 8}),
        (conv("weights", 16, 40, TILING), {"staged": 0}),
        (conv("weights", 3, 16, [axis(5), axis(6), axis(41, 3, 2)]), {"swapped": 0}),
    ],
)
def test_prefetches_in_the_sum_change_no_result(problem, knobs):
    plan = plan_of("direct", problem, prefetched=2, **knobs)
    loops = re.findall(LOOP, assembly(problem, plan, HOST), re.M)
    assert any("prefetch" in body and re.search("vfmadd|mulps", body) for _, body in loops)
    check(problem, plan, HOST)


@pytest.mark.parametrize(
    ("name", "groups", "types", "knobs"),
    [
        ("direct", 1, BYTES, {"staged": 0}),
        ("direct", 2, BFLOAT16, {"staged": 0, "paired": 1}),
        ("direct", 1, BYTES | {"x_dtype": "int8"}, {}),
        ("winograd", 1, BYTES | {"x_dtype": "int8"}, {}),
        ("depthwise_strips", 24, BYTES | {"x_dtype": "int8"}, {}),
    ],
)
def test_narrow_channels_are_loaded_as_whole_words(name, groups, types, knobs):
    problem = conv("forward", 24, 24, [axis(6, before=0)] * 3, groups=groups, **types)
    machine = with_instructions_of("avx512_bf16")
    check(problem, plan_of(name, problem, machine, **knobs), machine)


def test_no_kernel_claims_the_moments_of_a_single_channel():
    problem = conv("forward", 8, 1, [axis(8)] * 3, epilogue=Epilogue(moment_groups=1))
    with pytest.raises(ValueError, match="several channels"):
        default_plan(problem, HOST, 1)
