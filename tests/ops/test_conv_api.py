"""The public convolutions and deconvolutions, against PyTorch and the reference."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import tvm_ops
from support.torch_reference import (
    assert_close,
    blocked,
    channels_last,
    expected,
    expected_gradients,
    integers,
    normal,
)
from tvm_ops import reference
from tvm_ops.compiler.worker import call_in_worker
from tvm_ops.dispatch.choice import choose_for
from tvm_ops.machine.table import MACHINES
from tvm_ops.workloads.conv import ConvLayer


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank, transposed, groups = (3, 3, 2, 1)[seed // 2 % 4], seed % 2, int(rng.choice([1, 1, 2, 3]))
    kernel, stride, dilation, padding = (
        rng.integers(low, high, rank) for low, high in ((1, 5), (1, 4), (1, 3), (0, 3))
    )
    size = (kernel - 1) * dilation + rng.integers(1, 9, rank) + 2 * transposed * padding
    inputs, outputs = rng.integers(1, 12, 2) * groups
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    if transposed:
        options["output_padding"] = rng.integers(0, stride)
    options = {name: value.tolist() for name, value in options.items()} | {"groups": groups}
    weight = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    shapes = (rng.integers(1, 3), inputs, *size), (*weight, *kernel), (outputs,)
    return f"{'de' * transposed}conv{rank}d", shapes, options


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry(seed):
    op, shapes, options = random_case(seed)
    dtype, bound = (np.float64, 1e-12) if seed in (2, 5) else (np.float32, 2e-5)
    arrange = channels_last if seed % 3 == 0 else np.asarray
    forward, backward = getattr(tvm_ops, op), getattr(tvm_ops, f"{op}_backward")
    for make in (normal, integers):
        x, weight, bias = (make(shape, number, dtype) for number, shape in enumerate(shapes))
        with tvm_ops.record() as seen:
            y = forward(arrange(x), weight, bias, **options, algorithm="direct")
        grad = make(y.shape, 3, dtype)
        gradients = backward(arrange(grad), arrange(x), weight, **options, algorithm="direct")
        wanted = [
            expected(op, x, weight, bias, **options),
            *expected_gradients(op, grad, x, weight, bias, **options),
        ]
        for got, want in zip([y, *gradients], wanted, strict=True):
            assert got.dtype == dtype
            assert_close(got, want, 0 if make is integers else bound)

    # On the integers: the reference agrees, and the three contractions are each other's adjoints.
    problem = next(iter(seen)).problem("forward")
    inputs = [
        array.reshape(operand.shape) for array, operand in zip((x, weight, bias), problem.inputs, strict=True)
    ]
    assert_array_equal(reference.evaluate(problem, inputs)[0].reshape(y.shape), y)
    pairs = [(y, grad), (x, gradients[0]), (weight, gradients[1]), (bias, gradients[2])]
    by_y, by_x, by_weight, by_bias = ((a.astype(np.float64) * b).sum() for a, b in pairs)
    assert by_y - by_bias == by_x == by_weight


@pytest.mark.parametrize("op", ["conv3d", "deconv3d"])
def test_the_default_algorithm_and_each_gradient_alone(op):
    x, weight = normal((1, 16, 8, 9, 10)), normal((16, 16, 3, 3, 3), 1)
    grad = normal(x.shape, 2)
    want_x, want_weight = expected_gradients(op, grad, x, weight, padding=1)
    assert_close(getattr(tvm_ops, op)(x, weight, padding=1), expected(op, x, weight, padding=1))
    assert_close(getattr(tvm_ops, f"{op}_backward_data")(grad, weight, x.shape, padding=1), want_x)
    assert_close(
        getattr(tvm_ops, f"{op}_backward_weights")(grad, x, weight.shape, padding=1), want_weight, 5e-5
    )


def test_a_forced_algorithm_does_not_apply_to_the_bias_gradient():
    x, weight = normal((1, 16, 8, 9, 10)), normal((16, 16, 3, 3, 3), 1)
    got = tvm_ops.conv3d_backward(x, x, weight, padding=1, algorithm="winograd")
    for gradient, want in zip(
        got, expected_gradients("conv3d", x, x, weight, np.zeros(16), padding=1), strict=True
    ):
        assert_close(gradient, want, 5e-5)


@pytest.mark.parametrize("poisoned", ["x", "weight"])
@pytest.mark.parametrize("hold", [np.asarray, tvm_ops.constant])
def test_non_finite_values_land_where_the_definition_puts_them(poisoned, hold):
    arrays = {"x": normal((1, 16, 8, 9, 10)), "weight": normal((16, 16, 3, 3, 3), 1)}
    arrays[poisoned][0, 3, 1, 1, 1] = np.nan if poisoned == "x" else np.inf
    got = tvm_ops.conv3d(arrays["x"], hold(arrays["weight"]), padding=1, algorithm="winograd")
    np.testing.assert_allclose(got, expected("conv3d", *arrays.values(), padding=1), atol=1e-3)


def test_same_and_asymmetric_padding():
    x, weight = integers((1, 2, 5, 6, 7)), integers((3, 2, 2, 3, 4), 1)
    pairs = ((0, 1), (0, 1), (1, 2))
    want = expected("conv3d", np.pad(x, ((0, 0), (0, 0), *pairs)), weight, stride=2)
    for padding in ("same", "SAME", pairs, np.array(pairs)):
        assert_array_equal(tvm_ops.conv3d(x, weight, None, 2, padding, algorithm="direct"), want)
    upsampled = tvm_ops.deconv3d(
        want.astype(np.float32), weight, stride=2, padding="same", algorithm="direct"
    )
    assert_array_equal(upsampled, expected("deconv3d", want, weight, stride=2)[:, :, :6, :6, 1:9])


@pytest.mark.parametrize(("activation", "slope"), [("relu", 0), (("leaky_relu", 0.25), 0.25)])
def test_fused_activation(activation, slope):
    x, weight, bias = integers((1, 3, 9)), integers((3, 5, 2), 1), integers(5, 2)
    want = expected("deconv1d", x, weight, bias, stride=2)
    got = tvm_ops.deconv1d(x, weight, bias, 2, activation=activation)
    assert_array_equal(got, np.where(want < 0, want * slope, want))


@pytest.mark.parametrize("layout", ["NDHWC", "NCDHW8c", "NCDHW16c"])
def test_layouts(layout):
    def arrange(array, fill=0):
        return np.moveaxis(array, 1, -1) if layout == "NDHWC" else blocked(array, int(layout[5:-1]), fill)

    x, weight, grad = (
        integers((2, 10, 3, 4, 5)),
        integers((19, 10, 1, 2, 2), 1),
        integers((2, 19, 3, 3, 4), 2),
    )
    options = {"layout": layout, "algorithm": "direct"}
    want = arrange(expected("conv3d", x, weight))
    out = np.full(want.shape, np.nan, np.float32)
    assert tvm_ops.conv3d(arrange(x, np.nan), weight, out=out, **options) is out
    assert_array_equal(out, want)
    got = tvm_ops.conv3d_backward(arrange(grad, np.nan), arrange(x, np.nan), weight, **options)
    want_x, *rest = expected_gradients("conv3d", grad, x, weight, np.zeros(19))
    for gradient, want in zip(got, [arrange(want_x), *rest], strict=True):
        assert_array_equal(gradient, want)


@pytest.mark.parametrize(
    ("op", "letters", "axes"), [("conv2d", "HWIO", (2, 3, 1, 0)), ("deconv2d", "DWOHI", (3, 1, 2, 0))]
)
def test_weight_layouts(op, letters, axes):
    x, weight = integers((1, 4, 5, 6)), integers((4, 4, 2, 3), 1)
    options = {"weight_layout": letters, "algorithm": "direct"}
    stored = weight.transpose(axes).copy()
    y = getattr(tvm_ops, op)(x, stored, **options)
    assert_array_equal(y, expected(op, x, weight))
    got = getattr(tvm_ops, f"{op}_backward_weights")(y, x, stored.shape, **options)
    assert got.flags.c_contiguous
    assert_array_equal(got, expected_gradients(op, y, x, weight)[1].transpose(axes))
    # A view in that memory order is the same problem.
    assert_array_equal(getattr(tvm_ops, op)(x, stored.transpose(np.argsort(axes)), algorithm="direct"), y)


@pytest.mark.parametrize(
    ("x_type", "weight_type", "out_dtype", "result"),
    [
        (bfloat16, bfloat16, None, bfloat16),
        (np.float16, np.float16, "float32", np.float32),
        (bfloat16, np.float32, None, np.float32),
    ],
)
def test_16_bit_types(x_type, weight_type, out_dtype, result):
    x, weight, bias = (
        integers((1, 3, 4, 6), 0, x_type),
        integers((5, 3, 2, 2), 1, weight_type),
        integers(5, 2, x_type),
    )
    y = tvm_ops.conv2d(x, weight, bias, out_dtype=out_dtype, algorithm="direct")
    assert y.dtype == result
    assert_close(y, expected("conv2d", x, weight, bias), 0)
    if out_dtype is None:
        got = tvm_ops.conv2d_backward(y, x, weight, algorithm="direct")
        assert [each.dtype for each in got] == [x_type, weight_type, weight_type]
        for gradient, want in zip(got, expected_gradients("conv2d", y, x, weight, bias), strict=True):
            assert_close(gradient, want, 2**-8)


@pytest.mark.parametrize("op", ["conv2d", "deconv2d"])
def test_integer_types(op):
    rng = np.random.default_rng(0)
    x, weight = rng.integers(0, 256, (1, 6, 5, 7), np.uint8), rng.integers(-128, 128, (6, 6, 2, 2), np.int8)
    bias, sums = np.arange(6), expected(op, x, weight)
    exact = getattr(tvm_ops, op)(x, weight, bias)
    assert exact.dtype == np.int32
    assert_array_equal(exact, sums + bias[:, None, None])
    for scale in (2.0**-9, 2.0 ** -np.arange(6, 12)):
        got = getattr(tvm_ops, op)(x, weight, scale=scale, out_dtype=np.int8)
        assert got.dtype == np.int8
        assert_array_equal(got, np.rint(sums * np.reshape(scale, (-1, 1, 1))).clip(-128, 127))


def test_a_scale_rounds_an_int32_sum_to_float32():
    x, weight = np.full((1, 601, 1), 255, np.uint8), np.full((1, 601, 1), 127, np.int8)
    total = 601 * 255 * 127
    assert tvm_ops.conv1d(x, weight).item() == total
    assert tvm_ops.conv1d(x, weight, scale=1.0, out_dtype=np.int32).item() == int(np.float32(total)) != total


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_stride_above_the_kernel_with_groups():
    options = {"stride": (4, 4, 1), "padding": 1, "groups": 3}
    got = tvm_ops.conv3d_backward_weights(
        ones(1, 720, 3, 3, 5), ones(1, 720, 8, 8, 4), (720, 240, 2, 2, 2), **options
    )
    assert_close(got, np.full((720, 240, 2, 2, 2), 16))


def test_a_long_filter_on_one_axis():
    y = tvm_ops.conv3d(ones(1, 3, 4, 4, 32), ones(3, 1, 1, 1, 15), groups=3, padding=(0, 0, 7))
    assert_close(y, np.broadcast_to(np.convolve(np.ones(32), np.ones(15), "same"), (1, 3, 4, 4, 32)))


def test_a_kernel_that_covers_the_output():
    assert_close(
        tvm_ops.deconv3d(ones(200, 50, 1, 1, 1), ones(50, 1, 28, 28, 1)), np.full((200, 1, 28, 28, 1), 50)
    )


@pytest.mark.parametrize(("isa", "register"), [("avx512", "zmm"), ("avx2", "ymm")])
def test_the_assembly_has_wide_fused_multiply_adds(isa, register):
    layer = ConvLayer(op="conv3d", in_channels=19, out_channels=37, size=9, kernel=3, stride=2)
    for problem in layer.problems.values():
        plan = choose_for(problem, MACHINES[isa], 2, "auto").plan
        assembly = call_in_worker("tvm_ops.compiler.build:assembly", problem, plan, MACHINES[isa])
        assert re.search(rf"vfmadd\d+ps.*%{register}", assembly)


def test_a_row_of_bytes_that_ends_in_one_lane():
    x, weight = np.ones((1, 32, 2, 2, 17), np.uint8), np.ones((32, 32, 3, 3, 3), np.int8)
    memory = np.full(32 * 2 * 2 * 17 + 3, 7, np.uint8)
    y = memory[:-3].reshape(1, 32, 2, 2, 17)
    tvm_ops.conv3d(x, weight, padding=1, scale=0.5, out_dtype="uint8", out=y)
    assert (y == [128, *[192] * 15, 128]).all() and (memory[-3:] == 7).all()
