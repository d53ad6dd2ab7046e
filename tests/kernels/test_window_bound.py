"""Each result's error is bounded by its own window, counting is exact, and NaN lands where it should."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import tvm_ops
import tvm_ops.torch
from support import uneven
from support.convolutions import HOST, axis, conv, plan_of
from support.guarded import check, check_uneven, compiled, run_guarded
from support.onnx_models import Sketch
from tvm_ops import reference
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.planning.classes import class_of
from tvm_ops.problem.base import Axis
from tvm_ops.problem.fusion import Epilogue

VOLUME = [axis(9), axis(10), axis(13)]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("winograd", conv("forward", 6, 20, [axis(5, before=4), axis(9, 3, 2), axis(13)], "NCDHW", groups=2)),
        ("winograd", conv("data", 20, 24, [axis(9, 3, 2), axis(10, 2, 2), axis(13, 3, 1, 2)], batch=2)),
        ("winograd_phases", conv("forward", 2, 16, [axis(1, 1), axis(20, 3, 2), axis(23, 7, 2)])),
        ("winograd", conv("weights", 5, 9, [axis(5), axis(7, 3, 2), axis(6)])),
        ("direct", conv("data", 16, 20, [axis(9, 3, 2), axis(10), axis(13)])),
        ("depthwise_strips", conv("forward", 24, 24, VOLUME, groups=24)),
        ("depthwise_strips", conv("weights", 24, 24, VOLUME, groups=24)),
    ],
)
def test_one_kernel_takes_uneven_and_non_finite_values(name, problem):
    kind = class_of(problem)
    check(kind, plan_of(name, kind), HOST, sizes=[problem], is_uneven=True)


@pytest.fixture(scope="module")
def largest_tiles():
    problem = conv("forward", 4, 8, [axis(16)] * 3, epilogue=Epilogue("float32", moment_groups=4))
    return problem, compiled(problem, plan_of("winograd", problem, tile_d=4, tile_h=6, tile_w=4), HOST)


@pytest.mark.parametrize("edit", uneven.EDITS)
def test_the_largest_tiles_meet_the_bound(largest_tiles, edit):
    problem, code = largest_tiles
    for seed in range(12):
        check_uneven(code, problem, edit, seed)


@pytest.mark.parametrize("size", [1e37, 1e-39])
def test_values_near_the_ends_of_the_range_keep_their_bound(largest_tiles, size):
    problem, code = largest_tiles
    x, weight, bias = reference.make_inputs(problem)
    inputs = [x * np.float32(size), weight * np.float32(0.05 if size > 1 else 1e6), bias * 0]
    _, (result, *_) = run_guarded(code, problem, inputs, True, 2)
    assert uneven.share_of_bound(problem, inputs, result) < 0.01


def test_a_flat_result_stays_flat_and_has_no_variance():
    problem = conv("forward", 8, 8, [axis(12, before=0)] * 3, epilogue=Epilogue(moment_groups=8))
    x, weight = reference.make_inputs(problem)
    code = compiled(problem, plan_of("winograd", problem), HOST)
    _, (result, mean, variance) = run_guarded(code, problem, [np.full_like(x, 700), weight], True, 2)
    assert_array_equal(result, np.broadcast_to(mean.reshape(1, -1, 1, 1, 1), result.shape))
    assert_allclose(mean, 700 * weight.sum(axis=(1, 2, 3, 4), dtype=np.float64), atol=0.1)
    assert not variance.any()


def test_windows_that_lie_wholly_in_the_padding_give_zero():
    axes = Axis(1, 1, 2, before=-1), Axis(3, 1, 7, before=1), Axis(6, 1, 3, dilation=3)
    problem = conv("data", 3, 12, axes, groups=3)
    kind = class_of(problem.with_extents((2, 3, 6, 15, 3, 4, 10, 3)))
    check(kind, plan_of("winograd", kind, tile_d=6, tile_h=2, tile_w=1), HOST, sizes=[problem])


def box_mask(channels):
    mask = np.zeros((1, channels, 32, 32, 32), np.float32)
    mask[..., 9:19, 10:21, 13:22] = 1
    return mask


def winograd(x, weight):
    return tvm_ops.conv3d(x, weight.astype(np.float32), padding=1, algorithm="winograd")


def test_a_mask_value_spoils_only_the_windows_that_hold_it():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 16, 32, 32, 32), np.float32), rng.normal(0, 0.03, (16, 16, 3, 3, 3))
    clean = winograd(x, weight)
    x[0, 3, 14, 15, 16] = -1e9
    differences = np.abs(winograd(x, weight) - clean)
    differences[..., 13:16, 14:17, 15:18] = 0
    assert differences.max() < 5e-5


def test_a_window_of_zeros_gives_zero():
    result = winograd(box_mask(16), np.random.default_rng(0).standard_normal((16, 16, 3, 3, 3)))
    assert_array_equal(result.any(axis=1)[0], ndimage.maximum_filter(box_mask(1)[0, 0], 3) > 0)


CROSS = ndimage.generate_binary_structure(3, 1)
NARROW_BLUR = ndimage.gaussian_filter(np.pad([[[1.0]]], 1), 0.3)


@pytest.mark.parametrize("taps", [np.ones((3, 3, 3)), CROSS * np.arange(1, 4), CROSS / 7, NARROW_BLUR])
def test_weights_that_count_or_blur_touch_only_what_they_should(taps):
    got = winograd(box_mask(16), np.broadcast_to(taps, (16, 16, 3, 3, 3)))
    want = 16 * ndimage.correlate(box_mask(1)[0, 0].astype(np.float64), taps.astype(np.float64))
    is_whole = (taps == np.rint(taps)).all()
    assert_allclose(got[0, 5], want, rtol=0 if is_whole else 1e-5)


def test_counting_is_exact_in_float64_too():
    got = tvm_ops.deconv2d(np.ones((1, 8, 2, 65)), np.ones((8, 8, 3, 3)), padding=1)
    assert set(got.ravel()) == {32, 48}


@pytest.fixture(scope="module")
def layer_file(tmp_path_factory):
    """Saves one layer with a given weight. All such files share their kernels."""

    def save(weight):
        s = Sketch()
        y = s.Conv(s.input("x", (1, 16, 32, 32, 32)), weight, pads=[1] * 6)
        return s.save(tmp_path_factory.mktemp("layer") / "layer.onnx", y)

    return save


def through_pytorch(weight, layer_file):
    layer = torch.nn.Conv3d(16, 16, 3, padding=1, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.from_numpy(weight))
    return lambda x: tvm_ops.torch.optimize(layer)(torch.from_numpy(x)).numpy()


def through_onnx(weight, layer_file):
    return tvm_ops.load_model(layer_file(weight))


def through_a_library(weight, layer_file):
    path = layer_file(weight)
    return tvm_ops.load_model(tvm_ops.export(path, path.with_name("liblayer.so"), isa=HOST.isa))


@pytest.mark.parametrize("front_end", [through_pytorch, through_onnx, through_a_library])
def test_every_front_end_keeps_the_bound_and_counts_exactly(front_end, layer_file):
    problem = conv("forward", 16, 16, [axis(32)] * 3)
    x, weight = uneven.edited(problem, uneven.zeros_around)
    x[0, 3, 14, 15, 16] = -1e9
    assert uneven.share_of_bound(problem, [x, weight], front_end(weight, layer_file)(x)) < 0.01
    counts = front_end(np.ones_like(weight), layer_file)(box_mask(16))
    assert_array_equal(counts[0, 0], 16 * ndimage.correlate(box_mask(1)[0, 0], np.ones((3, 3, 3))))


def test_a_model_can_be_kept_from_winograd(layer_file):
    path = layer_file(Sketch().weight(16, 16, 3, 3, 3))
    fast = tvm_ops.export(path, path.with_name("libfast.so"), isa=HOST.isa)
    direct = tvm_ops.export(path, path.with_name("libdirect.so"), isa=HOST.isa, algorithm="direct")
    for source, algorithm, family in (
        (path, "auto", "winograd"),
        (path, "direct", "direct"),
        (direct, "direct", "direct"),
    ):
        (model := tvm_ops.load_model(source, algorithm=algorithm))(box_mask(16))
        assert family in [ALGORITHMS[row.kernel].family for row in model.report() if row.kernel]
    with pytest.raises(ValueError, match="export it again with algorithm='direct'"):
        tvm_ops.load_model(fast, algorithm="direct")
    with pytest.raises(ValueError, match="algorithm"):
        tvm_ops.load_model(path, algorithm="fft")


def test_a_phase_without_taps_reads_no_weight():
    problem = conv("data", 9, 32, [Axis(2, 1, 4, 2), Axis(1, 1, 2, 2, before=1), Axis(16, 4, 4, 5, before=1)])
    kind = class_of(problem)
    check(
        kind, plan_of("winograd", kind, tile_d=1, tile_h=1, tile_w=1), HOST, sizes=[problem], is_uneven=True
    )


def test_no_tile_mixes_the_phases_of_a_lone_dilated_window():
    problem = conv("data", 8, 8, [axis(9), Axis(6, 1, 3, 3, 2, -1), axis(9)])
    assert "stride and a dilation" in ALGORITHMS["winograd"].declines(problem, HOST)
