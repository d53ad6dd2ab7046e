"""`sliding_window` against MONAI, and the parts that it is made of."""

from random import Random

import numpy as np
import pytest
import torch

import tvm_ops
from support.volume_cases import by_monai, by_skimage, check_sliding_window, floats, model_of, peak_bytes
from tvm_ops import dispatch
from tvm_ops.planning.classes import class_of
from tvm_ops.predict import kernels
from tvm_ops.predict import volume as volumes
from tvm_ops.predict.resampling import resampled
from tvm_ops.predict.taps import Taps
from tvm_ops.predict.windows import Windows, predict
from tvm_ops.reference import mismatch


def identity(window):
    return window


@pytest.mark.parametrize("slab_bytes", [1, volumes.SLAB_BYTES])
def test_any_call_equals_monai(slab_bytes, monkeypatch):
    monkeypatch.setattr(volumes, "SLAB_BYTES", slab_bytes)
    for seed in range(18):
        check_sliding_window(Random(seed + slab_bytes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_on_a_tensor_or_an_integer_scan(dtype):
    torch.manual_seed(0)
    module, x = torch.nn.Conv2d(2, 3, 3, padding=1, dtype=dtype), (floats(1, 2, 9, 20) * 99).astype(np.int16)
    want = by_monai([lambda window: module(torch.tensor(window).to(dtype)).detach().numpy()], x, (8, 8))
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    for model, given in [
        (module, x),
        (torch.nn.ModuleList([module]), x),
        (lambda w: module(w.to(dtype)), tensor),
    ]:
        assert mismatch(tvm_ops.sliding_window(model, given, 8), want, 2e-6) is None


def test_windows_that_agree_give_exactly_their_value():
    x = floats(1, 3, 11, 14, 30)
    x[0, 0, :5], x[0, 1, 3, 4, 5:9], x[0, 2, 7, 7, 7:20] = -np.inf, np.inf, np.nan
    x[0, 1, 7, 7, 9:25], x[0, :, 0, 0], x[0, :, 9] = np.nan, -np.inf, 1
    np.testing.assert_array_equal(tvm_ops.sliding_window(identity, x, 6, mirror=(0, 2)), x)
    np.testing.assert_array_equal(tvm_ops.sliding_window(identity, x, 6, labels=True), x.argmax(1))


def test_hundreds_of_terms_do_not_drift():
    x, folds = floats(1, 2, 16, 16, 16), [lambda window, bias=bias: window + bias / 100 for bias in range(5)]
    assert mismatch(tvm_ops.sliding_window(folds, x, 8, mirror=(0, 1, 2)), x + 0.02, 2e-6) is None


def test_a_model_may_overwrite_its_window_and_reuse_its_result():
    x, kept = floats(1, 1, 20), np.empty((1, 1, 8), np.float32)

    def doubling(window):
        np.multiply(window, 2, kept)
        window[...] = np.nan
        return kept

    np.testing.assert_array_equal(tvm_ops.sliding_window([doubling, doubling], x, 8), 2 * floats(1, 1, 20))


def test_more_classes_than_a_byte_holds():
    x = floats(1, 300, 40, 5)
    labels = tvm_ops.sliding_window(identity, x, 16, labels=True)
    np.testing.assert_array_equal(labels, x.argmax(1).astype(np.int32), strict=True)
    assert labels.max() > 255


@pytest.mark.parametrize("axis", range(3))
def test_labels_hold_only_the_open_means_whichever_axis_is_long(axis):
    lengths, model = np.roll([400, 16, 16], axis), model_of((16, 16, 16), classes=40)
    x = floats(1, 1, *lengths)
    peak = peak_bytes(lambda: tvm_ops.sliding_window(model, x, 16, labels=True, size=lengths + 3))
    assert peak < 40 * x.nbytes / 4


def test_logits_are_summed_where_they_are_returned():
    x, model = floats(1, 1, 40, 40, 40), model_of((16, 16, 16), classes=40)
    assert peak_bytes(lambda: tvm_ops.sliding_window(model, x, 16, overlap=0)) < 1.35 * 40 * x.nbytes


@pytest.mark.parametrize("apart", [None, 0, 2])
def test_a_scan_in_slabs_to_regions_and_probabilities_with_the_listed_kernels(apart):
    scan, size, regions = floats(1, 9, 8, 10), (9, 8, 10), (3, 1, 7)
    model, weights = model_of((6, 8, 8)), np.abs(floats(6, 8, 8))
    windows, calls = Windows([(0, 5, 7, 8), (-1,), (0, 4)], weights), []
    volume = np.pad(by_skimage(scan[None], (14, 5, 12), 3), [(0, 0), (0, 0), (0, 0), (1, 2), (0, 0)])
    sums, totals = np.zeros((1, 3, 14, 8, 12)), np.zeros((14, 8, 12))
    for d in windows.starts[0]:
        for w in windows.starts[2]:
            sums[:, :, d : d + 6, :, w : w + 8] += weights * model(volume[:, :, d : d + 6, :, w : w + 8])
            totals[d : d + 6, :, w : w + 8] += weights
    logits = (sums / totals)[:, :, :, 1:6]
    for axis, out in enumerate(size):
        logits = by_skimage(logits, (*size[:axis], out, *logits.shape[axis + 3 :]), int(axis != apart))
    powers, depth = np.exp(logits[0]), 0

    with dispatch.record() as recording:
        lazy = resampled(scan, (14, 5, 12), 3)
        taps = [Taps.of(lazy.shape[1 + axis], size[axis], int(axis != apart)) for axis in range(3)]
        for part in predict(0, [model], lazy, windows, (), taps, lambda: calls.append(1)):
            assert part.box[0].start == depth
            own, depth = powers[:, *part.box], part.box[0].stop
            np.testing.assert_array_equal(part.labels(), own.argmax(0))
            np.testing.assert_array_equal(part.labels(regions), np.select(own[::-1] > 1, regions[::-1]))
            assert mismatch(part.probabilities(), own / own.sum(0), 1e-5) is None
            assert mismatch(part.probabilities(sigmoid=True), own / (1 + own), 1e-5) is None
    assert (depth, len(calls)) == (9, len(windows))
    listed = kernels.problems(3) + kernels.problems(3, regions)
    assert set(map(class_of, recording.calls())) == set(map(class_of, listed))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": []}, "empty list"),
        ({"model": "model.onnx"}, "must be a loaded model"),
        ({"model": lambda w: (w, w)}, "gave a tuple"),
        ({"model": lambda w: None}, "the model's result must be"),
        ({"model": lambda w: w * 1j}, "the model's result must hold real numbers"),
        ({"model": lambda w: w[..., ::2]}, r"gave \(1, 2, 4, 2\) for a window of \(1, 2, 4, 4\)"),
        ({"model": [identity, lambda w: w[:, :1]]}, "1 channels, after 2"),
        ({"x": floats(0, 2, 9, 9)}, "x is empty"),
        ({"x": floats(9, 9)}, "batch, channels"),
        ({"patch": (4, 4, 4)}, "patch must have one value or one per axis"),
        ({"patch": 0}, "patch must be from 1"),
        ({"patch": 2**24}, "a window would have shape"),
        ({"overlap": 1}, "overlap must be at least 0 and below 1"),
        ({"blend": "gauss"}, "did you mean 'gaussian'"),
        ({"mirror": (2, 3)}, "spatial axis in mirror must be from 0 to 1"),
        ({"size": (9, 0)}, "size must be from 1"),
        ({"labels": "yes"}, "labels must be true or false"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tvm_ops.sliding_window(**{"model": identity, "x": floats(1, 2, 9, 9), "patch": 4} | changes)
