"""What random inputs would miss in the pooling and summing kernels: ties, NaN, long sums, bad indices."""

from dataclasses import replace

import numpy as np
import pytest

from support.guarded import check, compiled, run_guarded, runnable_machines
from tvm_ops import reference
from tvm_ops.compiler.build import assembly
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.machine.detection import host_machine
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.classes import class_of
from tvm_ops.planning.planner import best_plan_of, default_plan
from tvm_ops.problem.base import Axis
from tvm_ops.problem.channelwise import ChannelSum
from tvm_ops.problem.plan import Plan
from tvm_ops.problem.pool import AdaptivePool, Pool
from tvm_ops.problem.status import Status
from tvm_ops.runtime import memory

HOST = host_machine()
OVERLAPPING = Pool(
    "max", 1, 9, (Axis(5, 5, 3, before=1), Axis(6, 3, 3, 2, before=1), Axis(19, 10, 3, 2, before=1))
)


def plan_of(name, problem, **knobs):
    return Plan.of(name, best_plan_of(ALGORITHMS[name], problem, HOST, 2).knobs | knobs)


def awkward_inputs(problem):
    """Ties everywhere, with scattered NaN and a channel of -inf."""
    *others, x = reference.make_inputs(problem, small_integers=True)
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    x[:, 1], x[:, 2, ::2] = -np.inf, np.inf
    return [*others, x]


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
@pytest.mark.parametrize("split", [0, 1])
@pytest.mark.parametrize("options", [{"indices": True}, {"backward": True}], ids=str)
def test_ties_and_nan_do_not_depend_on_the_order_of_axes(layout, split, options):
    problem = replace(OVERLAPPING, layout=layout, **options)
    check(
        problem, plan_of("tiled_pool", problem, split_h=split, split_w=split), HOST, awkward_inputs(problem)
    )


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_a_strip_keeps_non_finite_cells_to_their_windows(kind):
    problem = replace(OVERLAPPING, kind=kind, layout="NDHWC")
    check(problem, plan_of("pool_strips", problem), HOST, awkward_inputs(problem))


@pytest.mark.parametrize(
    ("name", "kind", "layout"),
    [("tiled_pool", "avg", "NCDHW"), ("tiled_pool", "max", "NCDHW"), ("pool_strips", "max", "NDHWC")],
)
def test_a_non_finite_gradient_reaches_only_its_own_cells(name, kind, layout):
    problem = replace(OVERLAPPING, kind=kind, backward=True, indices=kind == "max", layout=layout)
    inputs = reference.make_inputs(problem)
    inputs[0][0, 0, 2, 1, 4], inputs[0][0, 1, 0, 0, -1] = np.nan, np.inf
    check(problem, plan_of(name, problem), HOST, inputs)


@pytest.mark.parametrize(
    ("name", "knobs"),
    [
        ("tiled_pool", {}),
        ("pool_strips", {}),
        ("scattered_max_gradient", {"in_place": 0}),
        ("scattered_max_gradient", {"in_place": 1}),
    ],
)
def test_an_index_outside_the_volume_is_reported_and_touches_nothing(name, knobs):
    problem = replace(OVERLAPPING, backward=True, indices=True, layout="NDHWC")
    kernel = compiled(problem, plan_of(name, problem, **knobs), HOST)
    grad, indices = reference.make_inputs(problem)
    assert run_guarded(kernel, problem, [grad, indices], True, 2)[0] == 0
    for index in (-1, 5 * 6 * 19, 2**32 + indices[0, -1, -1, -1, -1], -(2**63)):
        wrong = indices.copy()
        wrong[0, -1, -1, -1, -1] = index
        assert run_guarded(kernel, problem, [grad, wrong], True, 2)[0] == Status.INDEX_OUT_OF_RANGE


def scattered(problem, grad, indices, empty):
    """In float64. `empty` windows pass nothing."""
    want = np.zeros((problem.batch, problem.channels, np.prod(problem.sizes[0])))
    for at in np.ndindex(want.shape[:2]):
        np.add.at(want[at], indices[at][~empty[at]], grad[at][~empty[at]].astype(float))
    return want.reshape(problem.x.shape)


def check_out_of_window(problem, code, gathers):
    """One index at a time, since any one that is noticed would hide one that is not."""
    kernel, rng = code.at(problem.extents), np.random.default_rng(0)
    scratch = memory.allocate(1 + sum(kernel.sizes))
    grad, right = reference.make_inputs(problem, small_integers=True)
    grad[grad == 0] = 1

    def check_one(indices):
        arrays = [*map(reference.to_memory, problem.inputs, (grad, indices)), reference.blank(problem.x)]
        assert kernel.run(scratch.ctypes.data, 1, *(each.ctypes.data for each in arrays)) == 0
        got, want = reference.from_memory(problem.x, arrays[-1]), scattered(problem, grad, indices, right < 0)
        np.testing.assert_array_equal(got.astype(float), want.astype(got.dtype).astype(float))

    for cell in rng.integers(np.prod(problem.sizes[0]), size=300):
        indices = right.copy()
        indices.flat[rng.integers(indices.size)] = cell
        check_one(indices)
    check_one(right)
    assert not (gathers and scratch[0]), "it marked a sound index as out of its window, which is slow"


PADDED = Pool("max", 1, 4, (Axis(4, 2, 3, 2, before=1),) * 3, backward=True, indices=True, layout="NDHWC")
DILATED = replace(
    PADDED, axes=(Axis(4, 3, 2, 2, 1, 2), Axis(5, 3, 3, 1, 2, 1), Axis(4, 2, 2, 1, 3, 1)), layout="NCDHW"
)
ADAPTIVE = AdaptivePool("max", 2, 2, (5, 5, 3), (2, 3, 2), backward=True, indices=True)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("pool_strips", PADDED),
        ("scattered_max_gradient", PADDED),
        ("tiled_pool", DILATED),
        ("tiled_pool", ADAPTIVE),
    ],
)
def test_every_plan_sends_a_gradient_to_any_cell_that_an_index_names(name, problem):
    kind = class_of(problem)
    check_out_of_window(problem, compiled(kind, plan_of(name, kind), HOST), name != "scattered_max_gradient")


def test_out_of_window_gradients_in_16_bits_are_summed_in_32():
    """The volume is more than one block of sums, and 256 + 1 is 256 in bfloat16."""
    axes = (Axis(), Axis(300, 150, 2, 2), Axis(500, 250, 2, 2))
    problem = replace(PADDED, axes=axes, x_dtype="bfloat16", y_dtype="bfloat16")
    grad, indices = reference.make_inputs(problem)
    grad[...], indices.flat[:512], indices.flat[-1024:] = 1, 149_999, 0
    kernel = compiled(kind := class_of(problem), plan_of("pool_strips", kind), HOST)
    status, (got,) = run_guarded(kernel, problem, [grad, indices], True, 2)
    assert status == 0
    np.testing.assert_array_equal(got, scattered(problem, grad, indices, indices < 0).astype(got.dtype))


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_long_sums_are_accurate_and_the_same_on_any_thread_count(layout):
    problem = ChannelSum(2, 2, (120, 130, 140), layout=layout)
    x = np.full(problem.x.shape, 0.1, np.float32)
    kernel = compiled(problem, default_plan(problem, HOST, 2), HOST)
    first, second = (run_guarded(kernel, problem, [x], True, threads)[1] for threads in (1, 3))
    reference.assert_matches(problem, [x], first)
    assert first[0].tobytes() == second[0].tobytes()


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("width", [31, 206])
def test_a_gradient_whose_stride_does_not_divide_its_vectors(kind, width):
    axes = (Axis(), Axis(7, 2, 3, 3), Axis(width, (width - 1) // 3, 4, 3))
    problem, machine = Pool(kind, 1, 2, axes, backward=True), runnable_machines()["avx512"]
    knobs = {"lanes": 16, "sliced": 0, "split_h": 0, "split_w": 0, "streamed": 0, "tile_kib": 8}
    check(problem, Plan.of("tiled_pool", knobs), machine)


def test_a_long_window_is_summed_accurately():
    problem = Pool("avg", 1, 2, (Axis(), Axis(), Axis(40_000, 2, 20_000, 20_000)), layout="NDHWC")
    check(problem, default_plan(problem, HOST, 2), HOST, [np.full(problem.x.shape, 0.1, np.float32)])


@pytest.mark.parametrize(("machine", "register"), [("avx512", "zmm"), ("avx2", "ymm")])
@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_max_pooling_uses_whole_registers(machine, register, layout):
    problem = Pool("max", 1, 32, (Axis(64, 32, 2, 2),) * 3, layout=layout)
    code = assembly(problem, default_plan(problem, MACHINES[machine], 2), MACHINES[machine])
    assert any("vmaxps" in line and register in line for line in code.splitlines())
    assert "vmaxss" not in code


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
@pytest.mark.parametrize("options", [{}, {"backward": True, "indices": True}], ids=str)
@pytest.mark.parametrize(("channels", "axis"), [(32, Axis(64, 32, 2, 2)), (48, Axis(28, 28, 3, before=1))])
def test_one_volume_makes_tasks_for_64_cores(layout, options, channels, axis):
    problem = Pool("max", 1, channels, (axis,) * 3, layout=layout, **options)
    plan = default_plan(problem, MACHINES["avx512"], 64)
    assert ALGORITHMS[plan.algorithm].estimate(problem, MACHINES["avx512"], plan.knobs).tasks >= 48


def test_scratch_does_not_grow_with_the_volume():
    def scratch(size):
        problem = Pool("max", 1, 4, (Axis(size, size, 3, before=1),) * 3, backward=True, layout="NDHWC")
        return sum(compiled(problem, default_plan(problem, HOST, 2), HOST).at(problem.extents).sizes)

    assert scratch(2000) < 1 << 20


@pytest.mark.parametrize("out", [(2, 3, 7), (1, 9, 1), (3, 1, 40)])
def test_an_adaptive_average_spreads_its_gradient_at_any_size(out):
    sizes = [
        AdaptivePool("avg", 2, 3, size, out, backward=True) for size in ((5, 37, 61), (2, 4, 3), (3, 9, 280))
    ]
    kind = class_of(sizes[0])
    check(kind, plan_of("spread_average_gradient", kind, lines=4), HOST, sizes=sizes)


def test_results_round_to_bfloat16_as_ml_dtypes_does():
    """Random bits hold subnormal values and NaN, and some are made ties."""
    problem = Pool("avg", 1, 37, (Axis(), Axis(), Axis(999, 999)), layout="NDHWC", y_dtype="bfloat16")
    bits = np.random.default_rng(0).integers(0, 2**32, problem.x.shape, np.uint32)
    bits[..., ::3] = bits[..., ::3] & 0xFFFF0000 | 0x8000
    kernel = compiled(problem, default_plan(problem, HOST, 2), HOST)
    (got,) = run_guarded(kernel, problem, [bits.view(np.float32)], True, 1)[1]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got.astype("f4"), bits.view("f4").astype(got.dtype).astype("f4"))


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_a_strided_maximum_in_ncdhw_scatters_its_gradient_on_few_cores(isa):
    kind = class_of(Pool("max", 1, 16, (Axis(80, 40, 2, 2),) * 3, backward=True, indices=True))
    assert default_plan(kind, MACHINES[isa], 2).algorithm == "scattered_max_gradient"
