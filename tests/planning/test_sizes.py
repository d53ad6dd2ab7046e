"""Open sizes, and the classes of calls that one kernel serves."""

import json
import math
import operator
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tvm_ops
from support.convolutions import axis, conv, plan_of
from support.guarded import check, runnable_machines
from support.random_problems import GENERATORS
from tvm_ops.machine.table import MACHINES
from tvm_ops.planning.classes import VOLUMES, class_of, classes_of
from tvm_ops.planning.planner import default_plan
from tvm_ops.problem import sizes
from tvm_ops.problem.base import LAYOUTS, Axis
from tvm_ops.problem.pool import AdaptivePool, Pool

ARGUMENTS = [sizes.argument(slot, 7.0, 1, 40) for slot in range(3)]
OPERATIONS = (operator.add, operator.sub, operator.mul, sizes.smaller, sizes.larger)


def formula(random, leaves, depth=3):
    """The same seed gives the same formula, of open sizes or of integers."""
    if depth == 0:
        return random.choice([*leaves, 1, 2, 5])
    first = formula(random, leaves, depth - 1)
    if random.random() < 0.3:
        return random.choice((operator.floordiv, operator.mod))(first, random.choice([*leaves, 2, 4, 3]))
    return random.choice(OPERATIONS)(first, formula(random, leaves, depth - 1))


@given(st.integers(0, 10**6), st.lists(st.integers(1, 40), min_size=3, max_size=3))
def test_an_open_size_has_the_value_that_integers_give(seed, values):
    opened, wanted = formula(Random(seed), ARGUMENTS), formula(Random(seed), values)
    assert sizes.evaluated(opened, values) == wanted
    low, high = sizes.bounds(opened)
    assert low <= wanted <= high
    assert sizes.evaluated(sizes.from_json(json.loads(json.dumps(sizes.to_json(opened)))), values) == wanted


@pytest.mark.parametrize("generate", GENERATORS.values(), ids=[kind.__name__ for kind in GENERATORS])
def test_a_call_belongs_to_its_class(generate):
    for seed in range(60):
        problem = generate(Random(seed), ("NCDHW", "NDHWC")[seed % 2])
        assert class_of(problem).holds(problem), problem


@pytest.mark.parametrize("contraction", ["forward", "data", "weights"])
@pytest.mark.parametrize(("layout", "width", "count"), [("NCDHW", 8, 6), ("NDHWC", 8, 1), ("NDHWC", 64, 2)])
def test_how_many_classes_of_volume_a_layer_has(contraction, layout, width, count):
    random = Random(0)
    shapes = [[random.randint(2, 2 ** random.randint(1, 8)) for _ in "dhw"] for _ in range(300)]
    problems = [conv(contraction, width, width, map(axis, shape), layout) for shape in shapes]
    classes = set(map(class_of, problems))
    assert len(classes) == count
    assert layout == "NCDHW" or classes == set(classes_of(problems[0]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (3, 3, 0)])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_max_pooling_has_two_classes_at_most(layout, window, ceil_mode):
    (kernel, stride, padding), random = window, Random(0)

    def pooling():
        edges = [random.randint(8, 128) for _ in "dhw"]
        outs = [(edge + 2 * padding - kernel + ceil_mode * (stride - 1)) // stride + 1 for edge in edges]
        axes = tuple(Axis(*pair, kernel, stride, 1, padding) for pair in zip(edges, outs, strict=True))
        return Pool("max", random.choice((1, 2, 16)), 32, axes, layout=layout)

    assert len({class_of(pooling()) for _ in range(100)}) <= (2 if layout == "NCDHW" else 1)


@pytest.mark.parametrize("contraction", ["forward", "data"])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2), (2, 2)])
def test_a_volume_strided_down_to_one_position_keeps_its_class(contraction, kernel, stride):
    def layer(out):
        return conv(contraction, 64, 64, [Axis(out * stride, out, kernel, stride, 1, (kernel - 1) // 2)] * 3)

    assert class_of(layer(1)) == class_of(layer(3))


def test_a_volume_pooled_down_to_one_voxel_needs_no_new_kernel():
    def kinds(edge):
        halved = Pool("avg", 1, 32, (Axis(2 * edge, edge, 2, 2),) * 3, layout="NDHWC")
        return class_of(halved), class_of(AdaptivePool("avg", 1, 32, (edge,) * 3, (1, 1, 1), layout="NDHWC"))

    assert kinds(1) == kinds(2) == kinds(40)


def test_a_class_does_not_hold_a_call_that_breaks_its_assumptions():
    flat = class_of(conv("forward", 8, 8, [axis(1), axis(20), axis(20)]))
    assert flat.holds(conv("forward", 8, 8, [axis(1), axis(300), axis(2)]))
    assert not flat.holds(conv("forward", 8, 8, [axis(2), axis(20), axis(20)]))


def test_sizes_on_each_side_of_a_class_boundary_compile_two_kernels(home):
    random = np.random.default_rng(0)
    weight = random.integers(-3, 4, (2, 3, 1, 1, 3)).astype(np.float32)
    shapes = [(7, 73, 8), (3, 9, 19), (16, 16, 16), (2, 3, 683), (2, 2, 1025), (32, 32, 32)]
    assert [math.prod(shape) < VOLUMES[3] for shape in shapes] == [True] * 3 + [False] * 3
    for shape in shapes:
        x = random.integers(-3, 4, (1, 3, *shape)).astype(np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0)] * 4 + [(1, 1)]), 3, axis=4)
        wanted = np.einsum("ncdhwt,kct->nkdhw", windows, weight[:, :, 0, 0])
        assert (tvm_ops.conv3d(x, weight, padding=(0, 0, 1), algorithm="direct") == wanted).all()
    assert len(list(home.rglob("*.plan"))) == 2


@given(st.integers(1, 64), st.integers(1, 1000))
def test_evened_blocks_are_as_many_and_as_small_as_can_be(block, extent):
    size, count = sizes.evened(block, extent), math.ceil(extent / block)
    assert (size - 1) * count < extent <= size * count


def test_a_short_row_stages_each_residue_that_begins_inside_a_vector():
    long, short = (
        conv("forward", 3, 2, [Axis(), Axis(5, 5), Axis(2 * out + 1, out, 3, 2)], "NCDHW") for out in (9, 1)
    )
    kind, machine = class_of(long), runnable_machines()["avx512"]
    plan = plan_of("direct_rows", kind, machine, block_h=1, block_w=16, rows=1)
    check(kind, plan, machine, sizes=[long, short])


def test_the_longest_axis_with_a_very_long_kernel_gets_a_plan():
    size, kernel = sizes.MAX_EXTENT, 2**24
    problem = conv("forward", 1, 1, [Axis(1, 1), Axis(1, 1), Axis(size, size - kernel + 1, kernel)])
    assert default_plan(class_of(problem), MACHINES["avx2"], 2).algorithm.startswith("direct")
