"""`resample` against scikit-image."""

from random import Random

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tvm_ops
from support.volume_cases import assert_equals_skimage, by_skimage, check_resample, floats, peak_bytes
from tvm_ops.predict import volume as volumes
from tvm_ops.predict.resampling import resampled
from tvm_ops.reference import mismatch


@pytest.mark.parametrize("slab_bytes", [1, 9000, volumes.SLAB_BYTES])
def test_any_sizes_and_memory_orders(slab_bytes, monkeypatch):
    monkeypatch.setattr(volumes, "SLAB_BYTES", slab_bytes)
    for seed in range(15):
        check_resample(Random(seed + slab_bytes))


def test_ties_of_order_0_fall_as_in_skimage():
    for size in range(1, 41):
        for out in range(1, 41):
            assert_equals_skimage(np.arange(size, dtype=np.float32)[None, None], (out,), 0)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "uint16", ">i2", "int32", "int64", "float16", bfloat16, "float64"]
)
def test_types(dtype):
    x = (np.abs(floats(1, 1, 9, 20, 21)) * 50).clip(0, 255).astype(int).astype(dtype)
    nearest = tvm_ops.resample(x, (14, 9, 30), order=0)
    assert nearest.dtype == x.dtype
    np.testing.assert_array_equal(nearest, by_skimage(x.astype(float), (14, 9, 30), 0))
    for order in (1, 3):
        assert_equals_skimage(x, (14, 9, 30), order, np.float32 if x.itemsize < 4 else np.float64)


def test_order_0_keeps_every_bit():
    x = np.array([[[2**63 - 1, -(2**52) + 1, 1]]])
    np.testing.assert_array_equal(tvm_ops.resample(x, 6, order=0), x.repeat(2, 2))


def test_a_spline_is_clipped_to_its_own_channel():
    x = np.zeros((1, 2, 8, 8, 8), np.float32)
    x[0, :, 4:] = np.array([1, 100])[:, None, None, None]
    y = tvm_ops.resample(x, 20, order=3)
    assert (y.min(), y[0, 0].max(), y[0, 1].max()) == (0, 1, 100)


@pytest.mark.parametrize("order", [1, 3])
def test_nan_stays_near_its_cell(order):
    x = floats(1, 1, 4, 5, 60)
    clean = tvm_ops.resample(x, (4, 5, 120), order=order)
    x[0, 0, 2, 2, 0] = np.nan
    y = tvm_ops.resample(x, (4, 5, 120), order=order)
    assert np.isnan(y[0, 0, 2, 2, :3]).all() and np.isnan(y).sum() < 32
    np.testing.assert_array_equal(y[..., 32:], clean[..., 32:])


@pytest.mark.parametrize("apart", [None, 0, 1, 2])
@pytest.mark.parametrize(("order", "order_apart"), [(3, 0), (1, 0), (3, 1)])
def test_a_volume_in_slabs_with_thick_slices_apart(apart, order, order_apart):
    x, size = np.sign(floats(2, 7, 12, 9)) * np.arange(1, 10, dtype=np.float32), (16, 5, 20)
    x *= np.arange(1, 8, dtype=np.float32)[:, None, None]
    if apart is None:
        want = by_skimage(x[None], size, order)[0]
    else:
        in_plane = by_skimage(np.moveaxis(x, apart + 1, 1), np.delete(size, apart), order)
        want = by_skimage(np.moveaxis(in_plane, 1, apart + 1)[None], size, order_apart)[0]
    lazy = resampled(x, size, order, apart, order_apart)
    assert (lazy.shape, lazy.dtype) == (want.shape, np.float32)
    assert mismatch(np.hstack([lazy[:, :3], lazy[:, 3:11], lazy[:, 11:40]]), want, 1e-6) is None


def test_an_integer_scan_is_never_converted_whole(monkeypatch):
    x = np.ones((1, 1, 2000, 32, 32), np.int16)
    monkeypatch.setattr(volumes, "SLAB_BYTES", 1 << 17)
    assert peak_bytes(lambda: tvm_ops.resample(x, (200, 4, 4), order=3)) < x.nbytes / 2


def test_an_empty_batch():
    assert tvm_ops.resample(floats(0, 2, 4, 4), (3, 5)).shape == (0, 2, 3, 5)


@pytest.mark.parametrize(
    ("x", "size", "order", "message"),
    [
        (floats(4, 4), 2, 1, "batch, channels"),
        (floats(1, 1, 0, 4), 2, 1, "empty spatial axis"),
        (floats(1, 1, 4).astype(complex), 2, 1, "real numbers"),
        ([[[1.0]]], 2, 1, "NumPy or DLPack"),
        (floats(1, 1, 4, 4), (2, 2, 2), 1, "one per axis"),
        (floats(1, 1, 4), 0, 1, "size must be from 1"),
        (floats(1, 1, 4), 2.5, 1, "size must be an integer"),
        (floats(1, 1, 4, 4, 4), 10**6, 1, "the result would have shape"),
        (floats(1, 1, 4), 2, 2, "order must be 0, 1 or 3"),
    ],
)
def test_bad_arguments(x, size, order, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tvm_ops.resample(x, size, order=order)
