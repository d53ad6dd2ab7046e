"""The public max and average pooling, against PyTorch."""

import numpy as np
import pytest
import torch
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
    torch_function,
)


def random_case(seed, kind):
    rng = np.random.default_rng(seed)
    rank = (3, 3, 2, 1)[seed % 4]
    kernel = rng.integers(1, 5, rank)
    options = {
        "kernel_size": kernel,
        "stride": rng.integers(1, 4, rank),
        "padding": rng.integers(0, kernel // 2 + 1),
    }
    options = {name: value.tolist() for name, value in options.items()} | {"ceil_mode": bool(seed % 2)}
    shape = (2, rng.integers(1, 20), *(2 * kernel + rng.integers(0, 6, rank)))
    return f"{kind}_pool{rank}d", shape, options, channels_last if seed % 3 == 0 else np.asarray


@pytest.mark.parametrize("seed", range(4))
def test_random_max_pooling(seed):
    op, shape, options, arrange = random_case(seed, "max")
    options["dilation"] = 1 + seed // 2
    x = integers(shape)  # full of ties
    want, want_indices = torch_function(op)(torch.from_numpy(x), **options, return_indices=True)
    y, indices = getattr(tvm_ops, op)(arrange(x), **options, return_indices=True)
    assert_array_equal(y, want)
    assert_array_equal(indices, want_indices.numpy(), strict=True)
    grad = integers(y.shape, 1)
    (want,) = expected_gradients(op, grad, x, **options)
    for given in (None, indices, channels_last(indices), indices.astype(np.int32, order="C")):
        got = getattr(tvm_ops, f"{op}_backward")(grad, arrange(x), **options, indices=given)
        assert_array_equal(got, want)
        assert got.strides == arrange(x).strides


@pytest.mark.parametrize("seed", range(4, 8))
def test_random_average_pooling(seed):
    op, shape, options, arrange = random_case(seed, "avg")
    options |= ({"divisor_override": 5}, {}, {"count_include_pad": False}, {})[seed % 4]
    dtype, bound = (np.float64, 1e-12) if seed == 5 else (np.float32, 2e-5)
    x = normal(shape, 0, dtype)
    y = getattr(tvm_ops, op)(arrange(x), **options)
    assert_close(y, expected(op, x, **options), bound)
    unread = arrange(np.full_like(x, np.nan))
    got = getattr(tvm_ops, f"{op}_backward")(y, unread, **options)
    assert_close(got, expected_gradients(op, y, x, **options)[0], bound)


def test_layouts_and_16_bit_types():
    x = integers((1, 10, 4, 6))
    want = expected("max_pool2d", x, kernel_size=2)
    assert_array_equal(tvm_ops.max_pool2d(blocked(x, 8), 2, layout="NCHW8c"), blocked(want, 8))
    got = tvm_ops.max_pool2d(np.moveaxis(x, 1, -1).astype(bfloat16), 2, layout="NHWC")
    assert_array_equal(got, np.moveaxis(want, 1, -1).astype(bfloat16), strict=True)
    got = tvm_ops.avg_pool2d(x.astype(np.float16), 2, out_dtype=np.float32)
    assert_array_equal(got, expected("avg_pool2d", x, kernel_size=2).astype(np.float32), strict=True)


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_windows_of_minus_infinity_or_nan(value):
    x = np.full((1, 1, 4, 4, 4), value, np.float32)
    y, indices = tvm_ops.max_pool3d(x, 2, return_indices=True)
    assert_array_equal(y, np.full((1, 1, 2, 2, 2), value))
    assert_array_equal(np.array(np.unravel_index(indices[0, 0], (4, 4, 4))) // 2, np.indices((2, 2, 2)))
    for given in (None, indices):
        assert tvm_ops.max_pool3d_backward(np.ones_like(y), x, 2, indices=given).sum() == 8


@pytest.mark.parametrize("index", [-1, 64, 2**32, -(2**63)])
def test_an_index_outside_the_volume_is_refused(index):
    x = normal((1, 1, 4, 4, 4))
    y, indices = tvm_ops.max_pool3d(x, 2, return_indices=True)
    indices[0, 0, 0, 0, 0] = index
    with pytest.raises(ValueError, match="indices are out of range"):
        tvm_ops.max_pool3d_backward(y, x, 2, indices=indices)


def test_an_index_in_another_window_is_followed():
    x, indices = np.ones((1, 1, 4, 4, 4), np.float32), np.full((1, 1, 2, 2, 2), 63)
    grad = tvm_ops.max_pool3d_backward(x[..., :2, :2, :2], x, 2, indices=indices)
    assert grad.ravel().tolist() == [0] * 63 + [8]


def test_a_window_of_padding_alone_passes_no_gradient():
    x = np.arange(3, dtype=np.float32).reshape(1, 1, 3)
    y, indices = tvm_ops.max_pool1d(x, 2, padding=[(3, 0)], return_indices=True)
    assert indices.tolist() == [[[-1, 0, 2]]]
    grad = tvm_ops.max_pool1d_backward(np.ones_like(y), x, 2, padding=[(3, 0)], indices=indices)
    assert grad.tolist() == [[[1, 0, 1]]]


def test_no_window_starts_in_the_trailing_padding():
    y = tvm_ops.max_pool3d(np.ones((1, 2, 3, 6, 5), np.float32), 3, 3, 1, ceil_mode=True)
    assert_array_equal(y, np.ones((1, 2, 2, 3, 2)))


def test_cells_past_the_edge_are_not_counted():
    y = tvm_ops.avg_pool3d(np.ones((1, 1, 4, 4, 4), np.float32), 3, 2, ceil_mode=True)
    assert_close(y, np.ones((1, 1, 2, 2, 2)))
    y = tvm_ops.avg_pool3d(np.ones((1, 1, 3, 3, 3), np.float32), 2, 1, "same", count_include_pad=False)
    assert_close(y, np.ones((1, 1, 3, 3, 3)))
