"""Lp pooling, adaptive pooling, LRN and reorder through the public functions, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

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
from tvm_ops.workloads.files import layers_of


@pytest.mark.parametrize(
    ("p", "arrange", "dtype", "bound"),
    [(2, np.asarray, np.float32, 2e-5), (1.5, channels_last, np.float64, 1e-12)],
)
def test_lp_pooling(p, arrange, dtype, bound):
    x, options = normal((2, 5, 6, 7, 19), 0, dtype), {"kernel_size": 3, "stride": (1, 2, 2)}
    y = tvm_ops.lp_pool3d(arrange(x), p, **options)
    assert_close(y, expected("lp_pool3d", abs(x), norm_type=p, **options), bound)
    grad = normal(y.shape, 1, dtype)
    (want,) = expected_gradients("lp_pool3d", grad, abs(x), norm_type=p, **options)
    assert_close(tvm_ops.lp_pool3d_backward(grad, arrange(x), p, **options), want * np.sign(x), bound)


def test_lp_pooling_of_extreme_values():
    x = np.array([[[0, 1e-44, 1e-30, -0.7, 1, 3e38, np.inf, np.nan]]], np.float32)
    assert_allclose(tvm_ops.lp_pool1d(x, 0.9, 1), abs(x), rtol=2e-5)
    x = np.array([[[0, 0, 0, -4]]], np.float32)
    assert_allclose(tvm_ops.lp_pool1d_backward(np.ones((1, 1, 2), np.float32), x, 0.5, 2), [[[0, 0, 0, -1]]])


@pytest.mark.parametrize(
    ("shape", "output_size", "arrange"),
    [
        ((2, 9, 5, 7, 23), (None, 9, 5), np.asarray),
        ((1, 20, 13, 6), (4, 3), channels_last),
        ((2, 3, 640), 1, np.asarray),
    ],
)
def test_adaptive_pooling(shape, output_size, arrange):
    x, rank = integers(shape), len(shape) - 2
    for op in (f"adaptive_avg_pool{rank}d", f"adaptive_max_pool{rank}d"):
        y = getattr(tvm_ops, op)(arrange(x), output_size)
        assert_close(y, expected(op, x, output_size=output_size))
        grad = integers(y.shape, 1)
        (want,) = expected_gradients(op, grad, x, output_size=output_size)
        assert_close(getattr(tvm_ops, op + "_backward")(grad, arrange(x), output_size), want)
    _, indices = getattr(tvm_ops, op)(arrange(x), output_size, return_indices=True)
    assert_array_equal(indices, getattr(F, op)(torch.from_numpy(x), output_size, return_indices=True)[1])
    assert_array_equal(getattr(tvm_ops, op + "_backward")(grad, arrange(x), output_size, indices), want)


@pytest.mark.parametrize(
    ("shape", "size", "beta", "arrange"),
    [
        ((3, 21), 4, 0.6, np.asarray),
        ((2, 7, 5, 9), 5, 0.75, np.asarray),
        ((1, 3, 2, 3, 2, 3), 9, 0.75, channels_last),
    ],
)
def test_lrn(shape, size, beta, arrange):
    x, grad, options = normal(shape), normal(shape, 1), {"size": size, "alpha": 0.5, "beta": beta, "k": 2}
    rows = [array.reshape(*shape[:2], -1) for array in (grad, x)]
    y = tvm_ops.lrn(arrange(x), **options)
    assert_close(y, expected("local_response_norm", rows[1], **options).reshape(shape))
    assert y.strides == arrange(x).strides
    (want,) = expected_gradients("local_response_norm", *rows, **options)
    assert_close(tvm_ops.lrn_backward(grad, arrange(x), **options), want.reshape(shape))


def test_reorder_through_every_layout():
    x = normal((2, 19, 3, 5, 21))
    last = tvm_ops.reorder(x, "NCDHW", "NDHWC")
    assert_array_equal(last, np.moveaxis(x, 1, -1))
    sixteen = tvm_ops.reorder(last, "NDHWC", "NCDHW16c", out=np.full_like(blocked(x, 16), np.nan))
    assert_array_equal(sixteen, blocked(x, 16))
    eight = tvm_ops.reorder(sixteen, "NCDHW16c", "ncdhw8c", channels=19)
    assert_array_equal(eight, blocked(x, 8))
    assert_array_equal(tvm_ops.reorder(eight, "NCDHW8c", "NCDHW", channels=19), x)
    assert tvm_ops.reorder(channels_last(x), "NCDHW", "NCDHW").flags.c_contiguous


def test_reorder_of_other_types_and_ranks():
    image = np.arange(2 * 5 * 7 * 3, dtype=np.uint8).reshape(2, 5, 7, 3)
    assert_array_equal(tvm_ops.reorder(image, "NHWC", "NCHW"), np.moveaxis(image, -1, 1), strict=True)
    x = normal((1, 4, 9))
    want = np.moveaxis(x, 1, -1).astype(bfloat16)
    assert_array_equal(tvm_ops.reorder(x, "NCW", "NWC", out_dtype=bfloat16), want, strict=True)


X = np.ones((1, 8, 4, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tvm_ops.lp_pool3d(X, 0, 2), "p must be positive"),
        (lambda: tvm_ops.lp_pool3d(X, np.inf, 2), "p must be a finite"),
        (lambda: tvm_ops.lp_pool3d(X, None, 2), "p must be a number"),
        (lambda: tvm_ops.adaptive_avg_pool3d(X, 0), "output_size must be from 1"),
        (lambda: tvm_ops.adaptive_max_pool3d(X, (2, 2)), "output_size must have one value"),
        (lambda: tvm_ops.adaptive_avg_pool3d_backward(X, X, 2), r"grad_output has shape \(1, 8, 4, 4, 4\)"),
        (lambda: tvm_ops.lrn(X, 0), "size must be from 1"),
        (lambda: tvm_ops.lrn(X, 3, beta="1"), "beta must be a number"),
        (lambda: tvm_ops.lrn(X.ravel(), 3), "expected at least 2 axes"),
        (lambda: tvm_ops.lrn(X.astype(int), 3), "x has type int64"),
        (lambda: tvm_ops.lrn_backward(X[..., 1:], X, 3), "grad_output has shape"),
        (lambda: tvm_ops.reorder(X, "NCDHW", "NCDHW4c"), "dst must be one of"),
        (lambda: tvm_ops.reorder(X, "NCDHW8c", "NCDHW"), "the last of size 8"),
        (lambda: tvm_ops.reorder(X, "NCDHW", "NDHWC", channels=7), "channels must be from 8 to 8"),
        (lambda: tvm_ops.reorder(X, "NCDHW", "NDHWC", out_dtype=np.int8), "out_dtype must be one of"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_recorded_calls_read_back_as_the_same_problems(tmp_path):
    with tvm_ops.record() as seen:
        tvm_ops.lp_pool1d(np.ones((1, 1, 8), np.float32), 0.9, 1)
        tvm_ops.adaptive_avg_pool1d(integers((2, 3, 640)), 1)
        tvm_ops.lrn(normal((3, 21)), 4, 0.5, 0.6, 2)
        tvm_ops.reorder(normal((1, 4, 9)), "NCW", "NWC", out_dtype=bfloat16)
    seen.save(tmp_path / "layers.json")
    read, recorded = layers_of(tmp_path / "layers.json"), layers_of(seen)
    assert [layer.op for layer in read] == ["lp_pool1d", "adaptive_avg_pool1d", "lrn", "reorder"]
    assert [layer.problems for layer in read] == [layer.problems for layer in recorded]
