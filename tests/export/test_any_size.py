"""Bundles whose kernels take sizes, from Python and from C."""

import json
import subprocess
from pathlib import Path
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tvm_ops
from support.any_size import CFunction, problem_at, random_layer, random_size
from tvm_ops import cli, reference
from tvm_ops.dispatch.solver import run_problem
from tvm_ops.export.bundles import classes_by_machine, functions_of
from tvm_ops.machine.detection import host_machine
from tvm_ops.planning.classes import class_of
from tvm_ops.problem.sizes import evaluator
from tvm_ops.workloads.files import layers_of

HERE = Path(__file__).parent
CONV, UP, POOL = layers_of(
    [
        {"name": "conv", "op": "conv2d", "in_channels": 8, "out_channels": 8, "size": 9, "kernel": 3,
         "bias": True, "layout": "NHWC", "algorithm": "winograd", "passes": "forward"},
        {"name": "up", "op": "deconv1d", "in_channels": 2, "out_channels": 3, "size": 5, "kernel": 3,
         "stride": 2, "padding": 2, "layout": "NCW8c", "passes": "forward"},
        {"name": "pool", "op": "avg_pool1d", "in_channels": 3, "size": 9, "kernel": 3, "stride": 2,
         "ceil_mode": True, "passes": "data"},
    ]
)  # fmt: skip


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    folder = tmp_path_factory.mktemp("any_size")
    (folder / "net.json").write_text(json.dumps([CONV.to_json()]))
    options = ["--any-size", "--isa", host_machine().isa, "-o", str(folder / "libnet.so")]
    assert cli.main(["export", str(folder / "net.json"), *options]) == 0
    return folder / "libnet.so"


@pytest.fixture(scope="module")
def other(net):
    return tvm_ops.export([UP, POOL], net.with_name("libother.so"), isa="generic", any_size=True)


def test_c_computes_or_refuses_every_size_within_its_buffers(net, other):
    for path, layer in ((net, CONV), (other, UP), (other, POOL)):
        CFunction(path, f"{path.stem[3:]}_{layer.name}_{layer.passes[0]}", layer).check(Random(0), 16)


@pytest.mark.parametrize(
    "size",
    [(1, 2, 9), (0, 9, 9), (1, -9, 9), (1, 9, 2**31), (1, 2**63 - 1, 9), (1, 2**20, 2**20), [2**31 - 1] * 3],
    ids=str,
)
def test_c_refuses_a_size_that_the_layer_cannot_take(net, size):
    CFunction(net, "net_conv_forward", CONV).assert_refuses(size)


@pytest.mark.parametrize("size", [(1, 6, 7), (2, 40, 33)], ids=str)
def test_c_and_python_give_the_bits_of_a_call_that_compiles(net, size):
    problem, function = problem_at(CONV, size), CFunction(net, "net_conv_forward", CONV)
    inputs = reference.make_inputs(problem)
    stored = list(map(reference.to_memory, problem.inputs, inputs))
    (want,) = run_problem(problem, stored, "winograd")
    with tvm_ops.load_bundle(net, strict=True):
        assert_array_equal(run_problem(problem, stored, "winograd")[0], want)
    for packed_for in (size, (1, 600, 600)):
        assert_array_equal(function.run(size, inputs, packed_for)[0], reference.from_memory(problem.y, want))


def test_a_nan_reaches_only_its_windows_from_c(net):
    inputs = reference.make_inputs(problem_at(CONV, size := (1, 11, 12)))
    inputs[0][0, 0, 0, 1, 5] = np.nan
    (y,) = CFunction(net, "net_conv_forward", CONV).run(size, inputs, (1, 99, 99))
    assert np.isnan(y[0, :, 0, :2, 3:6]).all() and np.isnan(y).sum() == 8 * 2 * 3


def test_the_header_serves_a_c_program(net):
    program, folder = net.with_name("user"), net.parent
    linking = ["-I", folder, "-L", folder, "-lnet", f"-Wl,-rpath,{folder}", "-o", program]
    subprocess.run(["gcc", "-Wall", "-Werror", HERE / "any_size_user.c", *linking], check=True)
    # A function keeps its latest plan, which must serve neither another size nor a refused one.
    first = ("2 7 30", "2 1 5 28 8 0 73.0")
    refused = ("1 2 9", "net_conv_forward: at this size an axis of the layer's output would have 0 cells")
    huge = ("1 1048576 1048576", "net_conv_forward: x would have more than 2^40 elements")
    calls = [first, first, refused, refused, first, ("2 7 41", "2 1 5 39 8 0 73.0"), huge, first]
    sizes = " ".join(size for size, _ in calls).split()
    printed = subprocess.check_output([program, *sizes], text=True).splitlines()
    assert [line.partition(" (")[0] for line in printed] == [line for _, line in calls]


def classes_of(layer):
    (function,) = functions_of("net", [layer], any_size=True)
    (classes,) = classes_by_machine(function, ["avx2"]).values()
    return classes


def serving(classes, problem, size):
    value = evaluator(size)
    held = (each for each in classes if all(value(condition) >= 0 for condition in each.conditions))
    return next(each.kind for each in held if problem.volume >= each.least)


@pytest.mark.parametrize("seed", [*range(20), 201])
def test_some_class_holds_every_size_and_is_mostly_that_of_a_call(seed):
    layer = random_layer(random := Random(seed))
    classes = classes_of(layer)
    for size in (random_size(random, layer, longest) for longest in (40, 3000) * 15):
        if problem := problem_at(layer, size):
            kind = serving(classes, problem, size)
            assert kind.holds(problem)
            plain = problem.op == "conv" and layer.padding != "same" and size[0] < 8
            if plain and min(min(axis.size, axis.out) for axis in problem.axes[-layer.rank :]) > 1:
                assert kind == class_of(problem)


@pytest.mark.parametrize("changes", [{"batch": 32}, {"size": [3, 50]}], ids=str)
def test_a_large_batch_or_a_unit_axis_in_the_file_has_its_own_class(changes):
    (layer,) = layers_of(CONV.to_json() | changes)
    classes = classes_of(layer)
    problem = layer.problem("forward")
    assert serving(classes, problem, [layer.batch, *layer.size]) == class_of(problem)


@pytest.mark.parametrize(
    "changes", [{"kernel": 4096, "stride": 4096}, {"stride": 100}, {"kernel": 700}], ids=str
)
def test_a_long_window_or_stride_has_a_class_for_every_remainder(changes):
    entry = {
        "op": "avg_pool1d",
        "in_channels": 1,
        "size": 9000,
        "kernel": 3,
        "stride": 1,
        "passes": "forward",
    }
    (layer,) = layers_of(entry | changes | {"ceil_mode": True})
    classes = classes_of(layer)
    for size in ((1, length) for length in range(4096, 4300, 7)):
        assert serving(classes, problem := problem_at(layer, size), size).holds(problem)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"op": "kernel", "computes": CONV.problem("forward").to_json()}, "export the model itself"),
        (
            {"op": "max_pool3d", "in_channels": 1, "size": 64, "kernel": 16, "padding": "same"},
            "'max_pool3d' cannot take any size, since its padding follows the size",
        ),
    ],
)
def test_a_layer_that_cannot_take_any_size_is_named(tmp_path, layer, message):
    with pytest.raises(ValueError, match=message):
        tvm_ops.export([layer], tmp_path / "libnet.so", any_size=True)
    assert not list(tmp_path.iterdir())
