"""Values that users count or compare, which are to be ONNX Runtime's and PyTorch's to the last bit."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

import tvm_ops
import tvm_ops.torch
from support.onnx_models import Sketch, interpret, interpreted, plans, volume
from tvm_ops.onnx.reading import read_model

OPEN = ("n", 3, "d", "h", "w")
X = volume(2, 3, 5, 10, 21)
MASK = (X > 0.3).astype(np.float32)
AWKWARD = np.float32([41, 47, 55]).reshape(3, 1, 1, 1)  # none times its reciprocal is 1


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(build, shape, dtype=np.float32):
        s = Sketch()
        return s.save(tmp_path / "m.onnx", build(s, s.input("x", shape, dtype)), dtype=TensorProto.UNDEFINED)

    return save


@pytest.fixture
def run(saved):
    """On compiled kernels."""
    return lambda build, x, shape=None: tvm_ops.load_model(saved(build, shape or x.shape, x.dtype))(x)


def assert_same(got, want):
    assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("shape", [None, (1, 1, "w")])
@pytest.mark.parametrize(
    ("size", "target", "coordinates", "rounding", "want"),
    [
        (9, [[1, 1, 1 / 3]], "asymmetric", "floor", [0, 3, 6]),
        (9, [[1, 1, 1 / 3]], "half_pixel", "floor", [1, 4, 7]),
        (9, [[1, 1, 1.1]], "half_pixel", "floor", range(9)),  # a volume that keeps its size is copied
        (7, [[1, 1, 2 / 3]], "asymmetric", "round_prefer_ceil", [0, 2, 3, 5]),
        (14, ["", [1, 1, 4]], "asymmetric", "round_prefer_floor", [0, 3, 7, 10]),
    ],
)
def test_resizing_picks_onnx_runtime_s_cells(size, target, coordinates, rounding, want, shape, run, saved):
    def build(s, x):
        return s.Resize(x, "", *target, coordinate_transformation_mode=coordinates, nearest_mode=rounding)

    x = np.arange(size, dtype=np.float32).reshape(1, 1, -1)
    assert_array_equal(run(build, x, shape)[0, 0], want)
    assert_array_equal(interpreted(saved(build, shape or x.shape), x)[0][0, 0], want)


@pytest.mark.parametrize("scale", [0.9, 0.7, 1.3, 0.29, 1 / 3, 10 / 3, 0.5 ** (1 / 3), 2.0])
def test_a_scaled_size_is_rounded_before_its_fraction_is_dropped(scale, saved):
    def build(s, x):
        return s.Resize(x, "", [1, 1, scale], mode="linear")

    sizes = [*range(4, 200), 1000, 9000, 65_530, 100_000]
    want = [int(np.float32(scale) * np.float32(size)) for size in sizes]
    opened, exported = (read_model(saved(build, (1, 1, "w")), as_pytorch) for as_pytorch in (False, True))
    assert [opened.at([(1, 1, size)])[1][0][2] for size in sizes] == want
    assert read_model(saved(build, (1, 1, 160))).outputs[0].shape[2] == want[sizes.index(160)]
    assert [exported.at([(1, 1, n)])[1][0][2] for n in sizes] == [math.floor(n * scale) for n in sizes]


def test_an_average_counts_no_cell_past_the_padding(run):
    options = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    got = run(lambda s, x: s.AveragePool(x, **options), floats([[1, 2, 3, 4, 5]]))
    assert_same(got, floats([[1.5, 3.5, 5]]))


def test_a_mask_s_sum_is_its_count(run):
    mask = (np.arange(1000) < 251).astype(np.float32)
    assert_same(run(lambda s, x: s.Cast(s.ReduceSum(x), to=TensorProto.INT32), mask), np.int32([251]))


@pytest.mark.parametrize("axes", [(2, 3, 4), (1,), (0,), (3,), (1, 2, 3, 4), (0, 2, 4), (0, 1, 2, 3, 4)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_sums_are_whole_and_means_are_rounded_once(axes, channels_last, saved):
    order = (0, 2, 3, 4, 1) if channels_last else range(5)
    mask, sums = np.ascontiguousarray(MASK.transpose(order)), MASK.sum(axes, keepdims=True)
    for operator, want in (("ReduceSum", sums), ("ReduceMean", sums / np.float32(MASK.size // sums.size))):

        def build(s, x, operator=operator):
            return getattr(s, operator)(s.Transpose(x, perm=np.argsort(order).tolist()), axes)

        assert_same(tvm_ops.load_model(saved(build, [OPEN[axis] for axis in order]))(mask), want)


STEPS = {
    "a quotient": (lambda s, x: s.Floor(s.Div(x, AWKWARD)), MASK * AWKWARD, MASK),
    "a count's quotient": (
        lambda s, x: s.Div(s.Conv(x, np.ones((1, 3, 1, 1, 1))), 41.0),
        MASK * 41,
        MASK.sum(1, keepdims=True),
    ),
    "standardising": (lambda s, x: s.Mul(s.Sub(x, AWKWARD), 1 / AWKWARD), X, (X - AWKWARD) * (1 / AWKWARD)),
    "a product and a sum": (lambda s, x: s.Sub(s.Mul(x, x), s.Mul(x, x)), X, np.zeros_like(X)),
    "a power": (
        lambda s, x: s.Pow(x, 4.0),
        floats(*range(-60, 60)),
        floats(*range(-60, 60)) ** 2 * floats(*range(-60, 60)) ** 2,
    ),
    "a power of ten": (lambda s, x: s.Pow(10.0, x), floats(*range(9)), floats(*(10**n for n in range(9)))),
    "a root": (lambda s, x: s.Pow(x, 0.5), floats(*range(99)) ** 2, floats(*range(99))),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_node_rounds_as_it_would_alone(name, run):
    build, x, want = STEPS[name]
    assert_same(run(build, x), want)


def test_an_optimised_model_rounds_a_product_before_it_subtracts():
    class Difference(torch.nn.Module):
        def forward(self, x):
            y = torch.nn.functional.avg_pool3d(x, 1)
            return y * x - x * y

    model = tvm_ops.torch.optimize(Difference())
    with torch.no_grad():
        assert not model(torch.tensor(X)).any()


def test_a_long_chain_of_curves_compiles(run):
    def build(s, x):
        for _ in range(4):
            x = s.Clip(s.Softplus(s.Neg(x)), 0.1, 1.5)
        return x

    want = X.astype(np.float64)
    for _ in range(4):
        want = np.logaddexp(0, -want).clip(0.1, 1.5)
    assert_allclose(run(build, X), want, rtol=1e-5)


def test_a_learnt_layer_still_takes_its_scale_and_shift(saved):
    def build(s, x):
        y = s.Conv(s.Cast(x, to=TensorProto.FLOAT16), s.weight(3, 3, 3, 3, 3).astype(np.float16))
        y = s.Add(s.Div(s.Cast(y, to=TensorProto.FLOAT), AWKWARD), AWKWARD)
        return s.Conv(s.Relu(s.Cast(y, to=TensorProto.FLOAT16)), s.weight(3, 3, 3, 3, 3).astype(np.float16))

    assert [step.problem.op for step in read_model(saved(build, OPEN)).program.steps] == ["conv", "conv"]


def as_half(s, x):
    return s.Cast(x, to=TensorProto.FLOAT16)


WIDE = floats(-2.7, 300, -1, 256.5, 3e9, np.nan)
CASTS = {
    "like a truth": (
        lambda s, x: s.CastLike(x, s.Less(x, 0.0)),
        floats(-2, 0, 0.5, 3),
        np.bool_([1, 0, 1, 1]),
    ),
    "like a moved truth": (
        lambda s, x: s.Cast(s.CastLike(x, s.Unsqueeze(s.Not(s.Less(x, 0.0)), [0])), to=TensorProto.FLOAT),
        floats(-2, 0, 0.5, 3),
        floats(1, 0, 1, 1),
    ),
    "through float16": (
        lambda s, x: s.Cast(as_half(s, x), to=TensorProto.FLOAT),
        floats(2049, 70000, 1e-8),
        floats(2048, np.inf, 0),
    ),
    "like a float16": (lambda s, x: s.CastLike(s.CastLike(x, as_half(s, x)), x), floats(2049), floats(2048)),
    "a truth to int64": (
        lambda s, x: s.Cast(s.Greater(x, 0.5), to=TensorProto.INT64),
        X,
        (X > 0.5).astype("i8"),
    ),
    "to uint8": (lambda s, x: s.Cast(x, to=TensorProto.UINT8), WIDE, np.uint8([254, 44, 255, 0, 0, 0])),
    "to int64": (
        lambda s, x: s.Cast(x, to=TensorProto.INT64),
        WIDE,
        np.int64([-2, 300, -1, 256, 3e9, -(2**63)]),
    ),
    "int64 to int32": (
        lambda s, x: s.Cast(x, to=TensorProto.INT32),
        np.int64([2**62 + 3, -1]),
        np.int32([3, -1]),
    ),
    "uint8 to int64": (lambda s, x: s.Cast(x, to=TensorProto.INT64), np.uint8([0, 255]), np.int64([0, 255])),
}


@pytest.mark.parametrize("name", CASTS)
def test_a_cast_is_done(name, run, saved):
    build, x, want = CASTS[name]
    assert_same(run(build, x), want)
    assert_same(interpreted(saved(build, x.shape, x.dtype), x)[0], want)


LONG = volume(2, 2, 32, 32, 32)
ROWS = torch.tensor(LONG).double().flatten(2)


@pytest.mark.parametrize("shape", [LONG.shape, ("n", 2, "d", "h", "w")])
def test_softmax_takes_a_whole_volume(shape, run):
    assert_allclose(run(lambda s, x: s.Softmax(s.Reshape(x, [0, 0, -1])), LONG, shape), ROWS.softmax(2), 1e-5)


PAST_LIMIT = LONG[..., :17].copy()
ITS_ROWS = torch.tensor(PAST_LIMIT).double().flatten(2)
TIED = PAST_LIMIT.round().reshape(4, -1)
TIED[0, [7, 9]] = np.nan
LONG_AXES = {
    "LogSoftmax": (lambda s, x: s.LogSoftmax(x), ITS_ROWS.float().numpy(), ITS_ROWS.log_softmax(2)),
    "LayerNormalization": (
        lambda s, x: s.LayerNormalization(x, *PAST_LIMIT[0], axis=2),
        PAST_LIMIT,
        torch.layer_norm(ITS_ROWS, ITS_ROWS.shape[2:], *ITS_ROWS[0]).reshape(PAST_LIMIT.shape),
    ),
    "ArgMax": (lambda s, x: s.ArgMax(x, axis=1, keepdims=0), TIED, TIED.argmax(1)),
    "the last ArgMax": (
        lambda s, x: s.ArgMax(x, axis=1, keepdims=0, select_last_index=1),
        TIED,
        TIED.shape[1] - 1 - TIED[:, ::-1].argmax(1),
    ),
    "Concat": (
        lambda s, x: s.Concat(*[x] * 100, axis=1),
        X[..., :1],
        np.tile(X[..., :1], (1, 100, 1, 1, 1)),
    ),
}


@pytest.mark.parametrize("name", LONG_AXES)
def test_what_one_kernel_cannot_hold_takes_several(name, saved):
    build, x, want = LONG_AXES[name]
    source = read_model(saved(build, x.shape))
    assert len(plans(source, [x.shape])) > 1
    assert_allclose(interpret(source, x)[0], want, rtol=0, atol=1e-5)


def test_an_optimised_model_leaves_such_a_softmax_to_pytorch():
    model = torch.nn.Sequential(torch.nn.AvgPool3d(1), torch.nn.Softmax(1))
    x = torch.tensor(LONG).reshape(1, -1, 1, 2, 2)
    with torch.no_grad():
        want = model(x)
        assert_allclose(tvm_ops.torch.optimize(model)(x), want, rtol=1e-5)
