"""GridSample and the rarer kinds of Resize, against PyTorch in float64 and against their definitions."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import tvm_ops
from support.guarded import check, runnable_machines
from support.onnx_models import Sketch, assert_close, interpreted, volume
from tvm_ops.onnx.reading import read_model
from tvm_ops.planning.planner import default_plan
from tvm_ops.problem.grid_sample import PADDINGS, GridSample

TORCH_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}
WILD = (np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**63), 1e5, -1.0, 1.0)


def sampler(folder, rank, channels, **options):
    s, axes = Sketch(), "dhw"[-rank:]
    x, grid = s.input("x", ("n", channels, *axes)), s.input("grid", ("n", *axes.upper(), rank))
    return s.save(folder / "sampler.onnx", s.GridSample(x, grid, **options))


def sampled(x, grid, mode="linear", padding_mode="zeros", align_corners=0):
    tensors = (torch.tensor(each, dtype=torch.float64) for each in (x, grid))
    return functional.grid_sample(*tensors, TORCH_MODES[mode], padding_mode, bool(align_corners)).numpy()


@pytest.mark.parametrize(
    ("mode", "rank"), [*itertools.product(TORCH_MODES, [2]), ("nearest", 3), ("linear", 3)]
)
def test_the_reference_samples_as_pytorch_does(mode, rank, tmp_path):
    for padding, corners, size in itertools.product(PADDINGS, (0, 1), ((4, 5, 7), (2, 1, 2))):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        x, grid = volume(2, 3, *size[-rank:]), 2 * volume(2, *(3, 6, 5)[-rank:], rank, seed=2)
        (got,) = interpreted(sampler(tmp_path, rank, 3, **options), x, grid)
        assert_close(got, sampled(x, grid, **options))


@pytest.mark.parametrize(
    ("mode", "padding", "layout"),
    [("linear", "zeros", "NDHWC"), ("nearest", "border", "NCDHW"), ("cubic", "reflection", "NCDHW")],
)
def test_wild_coordinates_stay_inside_the_volume(mode, padding, layout):
    grid = np.array(list(itertools.product(WILD, repeat=3)), np.float32).T.reshape(1, 3, 10, 10, 10)
    problem = GridSample(1, 3, (3, 1, 5), (10, 10, 10), mode, padding, mode == "cubic", layout=layout)
    machine = next(iter(runnable_machines().values()))
    check(problem, default_plan(problem, machine, 1), machine, [volume(1, 3, 3, 1, 5), grid])


def test_the_padding_takes_nothing_from_an_infinite_edge_and_nan_lies_outside(tmp_path):
    x, grid = volume(1, 1, 3, 4, 5), 1.5 * volume(1, 4, 5, 6, 3)
    x[0, 0, 0, 0], grid[0, 0, 0] = np.inf, np.nan
    want = sampled(x, grid)
    assert np.isinf(want).any() and not np.isnan(want).any()
    assert_close(tvm_ops.load_model(sampler(tmp_path, 3, 1))(x, grid), want)


def test_ties_between_two_cells_fall_as_in_pytorch(tmp_path):
    """Halving a label map puts every coordinate on a tie, but for its rounding."""
    model = tvm_ops.load_model(sampler(tmp_path, 3, 1, mode="nearest"))
    for size in ((6, 10, 14), (22, 2, 90)):
        x = torch.tensor(volume(1, 1, *size))
        grid = functional.affine_grid(torch.eye(3, 4)[None], [1, 1, *(n // 2 for n in size)], False)
        want = functional.grid_sample(x, grid, "nearest", align_corners=False)
        np.testing.assert_array_equal(model(x.numpy(), grid.numpy()), want)


def test_a_grid_that_does_not_fit_is_refused(tmp_path):
    model = tvm_ops.load_model(sampler(tmp_path, 3, 1))
    with pytest.raises(ValueError, match="differ on axis 0"):
        model(volume(2, 1, 3, 3, 3), volume(1, 3, 3, 3, 3))
    s = Sketch()
    y = s.GridSample(s.input("x", (1, 1, 3, 3, 3)), s.input("grid", (1, 3, 3, 3, 2)))
    with pytest.raises(ValueError, match="a coordinate for each axis"):
        read_model(s.save(tmp_path / "flat.onnx", y))


@pytest.mark.parametrize("corners", [False, True])
def test_cubic_resizing_is_pytorchs_bicubic(corners, tmp_path):
    s, kind = Sketch(), "align_corners" if corners else "half_pixel"
    x = s.input("x", ("n", 2, "h", "w"))
    y = s.Resize(x, "", [1, 1, 2.5, 0.75], mode="cubic", coordinate_transformation_mode=kind)
    model = tvm_ops.load_model(s.save(tmp_path / "cubic.onnx", y))
    for size in ((2, 4), (37, 41)):
        x = volume(2, 2, *size)
        want = functional.interpolate(torch.tensor(x).double(), None, (2.5, 0.75), "bicubic", corners)
        assert_close(model(x), want.numpy())


def tensorflow_resize(sketch, x, scales):
    options = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    return sketch.Resize(x, np.zeros(0), scales, **options)


def test_tensorflows_nearest_cell_is_pytorchs_nearest_exact(tmp_path):
    s = Sketch(11)
    y = tensorflow_resize(s, s.input("x", ("n", 2, "d", "h", "w")), [1, 1, 2.0, 0.5, 2.5])
    x = volume(1, 2, 3, 8, 7)
    want = functional.interpolate(torch.tensor(x), None, (2, 0.5, 2.5), "nearest-exact")
    np.testing.assert_array_equal(tvm_ops.load_model(s.save(tmp_path / "tf.onnx", y))(x), want)


def test_a_convolution_does_tensorflows_upsampling_as_it_loads(tmp_path):
    s = Sketch(11)
    y = tensorflow_resize(s, s.input("x", ("n", 2, "d", "h", "w")), [1, 1, 2.0, 2, 2])
    steps = read_model(s.save(tmp_path / "tf.onnx", s.Conv(y, s.weight(2, 2, 3, 3, 3)))).program.steps
    assert steps[-1].problem.prologue.parts[0].upsampling == (2, 2, 2)


@pytest.mark.parametrize("corners", [0, 1])
def test_an_affine_grid_follows_open_sizes(corners, tmp_path):
    s = Sketch()
    x, theta = s.input("x", ("n", 1, "d", "h", "w")), s.input("theta", ("n", 3, 4))
    path = s.save(tmp_path / "affine.onnx", s.AffineGrid(theta, s.Shape(x), align_corners=corners))
    x, theta = volume(2, 1, 3, 4, 5), volume(2, 3, 4)
    want = functional.affine_grid(torch.tensor(theta).double(), x.shape, bool(corners))
    assert_close(interpreted(path, x, theta)[0], want.numpy())
