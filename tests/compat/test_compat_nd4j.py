"""The libnd4j adapter, against libnd4j's own vectors and a reference built from its geometry."""

import functools
import json
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import tvm_ops
from support.paths import ROOT
from tvm_ops import reference
from tvm_ops.compat import nd4j
from tvm_ops.problem.base import Axis
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Epilogue
from tvm_ops.problem.pool import Pool

VECTORS = ROOT.parent / "shared" / "cases" / "nd4j.json"
WEIGHT_FORMATS = {"conv3dnew": ("DHWIO", "OIDHW", "ODHWI"), "deconv3d": ("DHWOI", "IODHW", "IDHWO")}


@pytest.mark.parametrize(
    "case", json.loads(VECTORS.read_text()) if VECTORS.exists() else [], ids=lambda case: case["name"]
)
def test_libnd4j_vector(case):
    inputs = [np.array(each["data"], np.float32).reshape(each["shape"]) for each in case["inputs"]]
    outputs = nd4j.run(case["op"], inputs, case["iargs"], case["targs"])
    for got, want in zip(outputs, case["outputs"], strict=True):
        if want is not None:
            assert got.shape == tuple(want["shape"])
            np.testing.assert_allclose(got.ravel(), want["data"], case["rtol"], case["atol"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def axis_of(op, size, kernel, stride, pad, dilation, same):
    """libnd4j's formulas. A deconvolution's axis is that of the convolution which it transposes."""
    reach = (kernel - 1) * dilation + 1
    if op == "deconv3d":
        out = stride * size if same else stride * (size - 1) + reach - 2 * pad
        return Axis(out, size, kernel, stride, dilation, math.trunc((reach - stride) / 2) if same else pad)
    out = math.ceil(size / stride) if same else (size + 2 * pad - reach) // stride + 1
    before = math.trunc(((out - 1) * stride + reach - size) / 2) if same else pad
    return Axis(size, out, kernel, stride, dilation, before)


def geometry(op, rows, same):
    """From (size, kernel, stride, pad, dilation) for each axis, three axes and the leading iargs."""
    axes = (Axis(),) * (3 - len(rows)) + tuple(axis_of(op, *row, same) for row in rows)
    return axes, [row[part] for part in range(1, 5) for row in rows] + [same]


def stored(volume, channels_last, rank=3):
    volume = volume.reshape(*volume.shape[:2], *volume.shape[-rank:])
    return np.ascontiguousarray(np.moveaxis(volume, 1, -1)) if channels_last else volume


def assert_close(outputs, wanted, bound=5e-5):
    for got, want in zip(outputs, wanted, strict=True):
        assert got.flags.c_contiguous and reference.mismatch(got, want, bound) is None


def check_conv(op, rows, same, channels_last, weight_format, bias_gradient):
    axes, iargs = geometry(op, rows, same)
    iargs += [channels_last, weight_format]
    transposed = op == "deconv3d"
    passes = ("data", "forward") if transposed else ("forward", "data")
    forward = Conv(passes[0], 2, 3, 4, axes, epilogue=Epilogue("float32"))
    x, weight, bias = reference.make_inputs(forward)
    (y,) = reference.evaluate(forward, [x, weight, bias])
    grad = normal(*y.shape)
    (grad_x,) = reference.evaluate(Conv(passes[1], 2, 3, 4, axes), [grad, weight])
    (grad_weight,) = reference.evaluate(
        Conv("weights", 2, 3, 4, axes), [grad, x] if transposed else [x, grad]
    )

    order = [("IODHW" if transposed else "OIDHW").index(each) for each in WEIGHT_FORMATS[op][weight_format]]
    inputs = [stored(x, channels_last), np.ascontiguousarray(weight.transpose(order)), bias[None]]
    assert_close(nd4j.run(op, inputs, iargs), [stored(y, channels_last)])
    grads = [stored(grad_x, channels_last), grad_weight.transpose(order), grad.sum((0, 2, 3, 4), float)[None]]
    count = 3 if bias_gradient else 2
    assert_close(nd4j.run(f"{op}_bp", [*inputs[:count], stored(grad, channels_last)], iargs), grads[:count])


def check_pool(op, rows, same, channels_last, extra):
    axes, iargs = geometry(op, rows, same)
    kind = {"max": "max", "avg": "avg", "pno": "lp"}[op[:3]]
    divisor = math.prod(axis.kernel for axis in axes) if kind == "avg" and extra else None
    pool = functools.partial(Pool, kind, 2, 3, axes, divisor=divisor, power=extra if kind == "lp" else None)
    x, grad = normal(*pool().x.shape), normal(*pool().y.shape)
    (y,) = reference.evaluate(pool(), [x])
    (grad_x,) = reference.evaluate(pool(backward=True), [grad] if kind == "avg" else [grad, x])
    x, y, grad, grad_x = (stored(each, channels_last, len(rows)) for each in (x, y, grad, grad_x))
    assert_close(nd4j.run(op, [x], [*iargs, extra, channels_last]), [y])
    assert_close(nd4j.run(f"{op}_bp", [x, grad], [*iargs, extra, channels_last]), [grad_x])


@pytest.mark.parametrize("same", [2, 3, -1])
@pytest.mark.parametrize("op", ["conv3dnew", "conv3dnew_bp"])
def test_causal_padding_is_refused(op, same):
    inputs = [np.ones((1, 1, 1, 1, 1), np.float32)] * (3 if op.endswith("_bp") else 2)
    with pytest.raises(ValueError, match=f"{op}: the padding mode must be 0 or 1"):
        nd4j.run(op, inputs, geometry(op, [(1, 1, 1, 0, 1)] * 3, same)[1])


# Under SAME, the leading pads of a convolution are -1, -2 and 1, and of a deconvolution -1, -2 and 0.
SKIPPING = [(8, 2, 4, 0, 1), (10, 1, 5, 0, 1), (5, 3, 2, 1, 1)]


@pytest.mark.parametrize(("op", "channels_last"), [("conv3dnew", 0), ("deconv3d", 1)])
def test_strides_and_negative_same_pads_in_convolutions(op, channels_last):
    assert [axis.before for axis in geometry(op, SKIPPING, 1)[0][:2]] == [-1, -2]
    check_conv(op, SKIPPING, 1, channels_last, 0, bias_gradient=op == "deconv3d")


@pytest.mark.parametrize(("op", "rank", "extra"), [("maxpool3dnew", 3, 0), ("pnormpool2d", 2, 3)])
def test_strides_and_negative_same_pads_in_pooling(op, rank, extra):
    check_pool(op, SKIPPING[:rank], 1, 1, extra)


@st.composite
def axis_rows(draw):
    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (3, 6, 2))
    size = draw(st.integers(0, 6)) + (kernel - 1) * dilation + 1
    return size, kernel, stride, draw(st.integers(0, kernel - 1)), dilation


@settings(max_examples=150)
@given(
    st.sampled_from([*WEIGHT_FORMATS, "maxpool3dnew", "avgpool3dnew", "maxpool2d", "avgpool2d"]),
    st.lists(axis_rows(), min_size=3, max_size=3),
    *(st.integers(0, most) for most in (1, 1, 2)),
)
def test_any_geometry(op, rows, same, channels_last, choice):
    """On oneDNN, which compiles nothing: this checks the translation of arguments, not the kernels."""
    assume(all(axis_of(op, *row, same).size > 0 for row in rows))
    if tvm_ops.dnnl.version() is None:
        pytest.skip("needs oneDNN")
    with pytest.MonkeyPatch.context() as patch:
        for name in tvm_ops.__all__:
            if "conv" in name or "pool" in name:
                patch.setattr(tvm_ops, name, functools.partial(getattr(tvm_ops, name), backend="dnnl"))
        if op in WEIGHT_FORMATS:
            check_conv(op, rows, same, channels_last, choice, bias_gradient=False)
        else:
            check_pool(op, rows[: 2 if op.endswith("2d") else 3], same, channels_last, choice % 2)


def test_lrn_gradient_is_the_true_one():
    """libnd4j's is right only for a gradO that is constant across channels, as in all of its vectors."""
    x, grad = normal(2, 3, 4, 10), normal(2, 3, 4, 11)[..., 1:]
    problem = Lrn(24, 10, (1, 1, 1), 2, 2, 1.0, 1.0, 1.0, backward=True)
    (want,) = reference.evaluate(problem, [each.reshape(problem.x.shape) for each in (grad, x)])
    assert_close(nd4j.run("lrn_bp", [x, grad], [2], [1.0, 1.0, 1.0]), [want.reshape(x.shape)])


PLAIN = [2, 2, 2, 1, 1, 1, 0, 0, 0, 1, 1, 1, 0]
DECONV = Conv("data", 1, 3, 2, (Axis(4, 3, 2),) * 3, epilogue=Epilogue("float32"))
X, WEIGHT, BIAS = reference.make_inputs(DECONV, small_integers=True)
(Y,) = reference.evaluate(DECONV, [X, WEIGHT, BIAS])
GRAD = np.sign(Y).astype(np.float32)
OURS = [*PLAIN, 0, 1]  # channels first, and weights as PyTorch has them


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype"),
    [("int32", "float32"), ("float64", "float32"), (bfloat16, "float32"), ("float32", "float64")],
)
def test_the_result_has_the_weights_type(x_dtype, weight_dtype):
    (y,) = nd4j.run("deconv3d", [X.astype(x_dtype), WEIGHT.astype(weight_dtype), BIAS], OURS)
    assert y.dtype == weight_dtype
    np.testing.assert_allclose(y, Y, atol=1e-4)


@pytest.mark.parametrize(
    ("x_dtype", "bias_dtype", "out_dtype"),
    [
        ("uint8", "int32", "int32"),
        ("uint8", "float32", "uint8"),
        ("int8", "int32", None),
        ("int8", "float32", "float32"),
    ],
)
def test_integer_deconvolution(x_dtype, bias_dtype, out_dtype):
    inputs = [(np.abs(X) * 20).astype(x_dtype), WEIGHT.astype("int8"), BIAS.astype(bias_dtype)]
    (exact,) = reference.evaluate(DECONV, inputs)
    (y,) = nd4j.run("deconv3d", inputs, OURS, out_dtype=out_dtype)
    assert y.dtype == (out_dtype or "int8")
    np.testing.assert_array_equal(
        y, exact.clip(*{"uint8": (0, 255), "int8": (-128, 127)}.get(y.dtype.name, (None, 1e9)))
    )


@pytest.mark.parametrize(
    ("dtypes", "out_dtype"),
    [
        (("float32", "float32", "bfloat16"), None),
        (("bfloat16", "float32", "float32"), None),
        (("bfloat16", "bfloat16", "bfloat16"), None),
        (("bfloat16", "bfloat16", "bfloat16"), ["bfloat16", "float32"]),
        (("uint8", "float64", "float32"), None),
    ],
)
def test_gradients_have_the_type_of_grad_output_unless_told(dtypes, out_dtype):
    x = np.abs(X)
    inputs = [array.astype(dtype) for array, dtype in zip((x, WEIGHT, GRAD), dtypes, strict=True)]
    grads = nd4j.run("deconv3d_bp", inputs, OURS, out_dtype=out_dtype)
    assert [grad.dtype.name for grad in grads] == (out_dtype or [dtypes[2]] * 2)
    (grad_x,) = reference.evaluate(Conv("forward", 1, 3, 2, DECONV.axes), [GRAD, WEIGHT])
    (grad_weight,) = reference.evaluate(Conv("weights", 1, 3, 2, DECONV.axes), [GRAD, x])
    assert_close(grads, [grad_x, grad_weight])  # small integers, which bfloat16 holds exactly


def test_a_kernel_size_of_zero_or_less_is_read_from_the_weights():
    assert_close(nd4j.run("deconv3d", [X, WEIGHT, BIAS], np.array([0, -1, *OURS[2:]])), [Y])


IMAGE, POOL = np.ones((1, 2, 4, 4), np.float32), [2, 2, 2, 2, 0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("op", "inputs", "iargs", "targs", "message"),
    [
        ("conv3d", [X, WEIGHT], OURS, [], "one of 'conv3dnew'.*not 'conv3d'"),
        ("deconv3d", [X], OURS, [], "deconv3d: expected 2 to 3 inputs, got 1"),
        ("deconv3d_bp", [X, WEIGHT], OURS, [], "expected 3 to 4 inputs, got 2"),
        ("deconv3d", [X, WEIGHT], PLAIN[:-1], [], "expected 13 to 15 integer arguments, got 12"),
        ("deconv3d", [X, WEIGHT], OURS, [1.0], "expected 0 float arguments, got 1"),
        ("deconv3d", [X[0], WEIGHT], OURS, [], "x has rank 4.*expected rank 5"),
        ("deconv3d", [X, WEIGHT[0]], OURS, [], "weights has rank 4.*expected rank 5"),
        ("deconv3d", [X, WEIGHT], [3, *OURS[1:]], [], r"\(2, 3, 2, 2, 2\); expected \(2, 3, 3, 2, 2\)"),
        ("conv3dnew", [X, WEIGHT], OURS, [], r"\(2, 3, 2, 2, 2\); expected \(2, 2, 2, 2, 2\), as OIDHW"),
        ("deconv3d", [X, WEIGHT, BIAS[:2]], OURS, [], "bias has length 2.*expected length 3"),
        ("deconv3d", [X, WEIGHT, BIAS[None, None]], OURS, [], "bias has rank 3.*expected rank 1 or 2"),
        ("deconv3d", [X, WEIGHT], [*PLAIN, 0, 3], [], "weight format must be from 0 to 2, not 3"),
        ("deconv3d", [X, WEIGHT], [2, 2, 2, 0, *OURS[4:]], [], "stride must be from 1.*not 0"),
        (
            "deconv3d_bp",
            [X, WEIGHT, GRAD[..., 1:]],
            OURS,
            [],
            r"\(1, 3, 4, 4, 3\); expected \(1, 3, 4, 4, 4\)",
        ),
        ("avgpool2d", [IMAGE], POOL[:-1], [], "expected 10 to 11 integer arguments, got 9"),
        ("avgpool2d", [IMAGE], [*POOL[:-1], 2], [], "divisor mode must be from 0 to 1, not 2"),
        ("maxpool2d", [IMAGE], [*POOL, 2], [], "data format must be from 0 to 1, not 2"),
        ("maxpool2d", [X], POOL, [], "x has rank 5.*expected rank 4"),
        ("maxpool2d_bp", [IMAGE, IMAGE], POOL, [], r"\(1, 2, 4, 4\); expected \(1, 2, 2, 2\)"),
        ("lrn", [IMAGE], [2], [1.0], "expected 3 float arguments, got 1"),
        ("lrn", [IMAGE], [-1], [1.0] * 3, "depth must be from 0.*not -1"),
        (
            "lrn_bp",
            [IMAGE, IMAGE.reshape(2, 1, 4, 4)],
            [2],
            [1.0] * 3,
            r"\(2, 1, 4, 4\); expected \(1, 2, 4, 4\)",
        ),
    ],
)
def test_errors_give_expected_and_actual(op, inputs, iargs, targs, message):
    with pytest.raises(ValueError, match=message):
        nd4j.run(op, inputs, iargs, targs)


@pytest.mark.parametrize(
    ("inputs", "iargs", "message"),
    [
        (IMAGE, POOL, "list of arrays"),
        ([IMAGE], [2.5, *POOL[1:]], r"iargs\[0\]"),
        ([None], POOL, "x must be"),
    ],
)
def test_wrong_types_are_named(inputs, iargs, message):
    with pytest.raises(TypeError, match=message):
        nd4j.run("maxpool2d", inputs, iargs)
