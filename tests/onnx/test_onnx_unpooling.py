"""MaxPool's indices, and the scattering that undoes a pooling, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tvm_ops
from support.onnx_models import Sketch, interpreted, volume
from tvm_ops.onnx.reading import read_model

OPEN = ("n", 3, "d", "h", "w")
OVERLAPPING = {"kernel_shape": [3] * 3, "strides": [2] * 3, "pads": [1] * 6}


def pytorchs_indices(s, x):
    """As its exporters write them."""
    y, indices = s.MaxPool(x, **OVERLAPPING, outputs=2)
    _, cells = s.MaxPool(x, kernel_shape=[1] * 3, outputs=2)
    return y, s.Sub(indices, s.Slice(cells, [0] * 3, [1] * 3, [2, 3, 4]))


def unpooled_by_pytorch(s, x):
    y, indices = pytorchs_indices(s, x)
    items = s.Mul(s.Gather(s.Shape(x), 0), 3)
    starts = s.Mul(s.Reshape(s.Range(0, items, 1), [-1, 3, 1, 1, 1]), s.ReduceProd(s.Shape(x, start=2)))
    flat = [s.Reshape(each, [-1]) for each in (s.ConstantOfShape(s.Shape(x)), s.Add(indices, starts), y)]
    return s.Reshape(s.ScatterND(flat[0], s.Unsqueeze(flat[1], [-1]), flat[2]), s.Shape(x))


def unpooled(s, x):
    return s.MaxUnpool(*s.MaxPool(x, **OVERLAPPING, outputs=2), s.Shape(x), **OVERLAPPING)


def test_pytorchs_indices_take_one_step(tmp_path):
    s, x = Sketch(), volume(2, 3, 5, 6, 7).round()  # with ties
    path = s.save(tmp_path / "indices.onnx", pytorchs_indices(s, s.input("x", OPEN))[1], dtype=0)
    assert len(read_model(path).program.steps) == 1
    want = functional.max_pool3d(torch.tensor(x), 3, 2, 1, return_indices=True)[1]
    np.testing.assert_array_equal(interpreted(path, x)[0], want)


@pytest.mark.parametrize("build", [unpooled, unpooled_by_pytorch])
def test_unpooling_puts_each_maximum_back_once(build, tmp_path):
    s, x = Sketch(), volume(2, 3, 5, 6, 7)
    path = s.save(tmp_path / "unpooled.onnx", build(s, s.input("x", OPEN)))
    y, indices = functional.max_pool3d(torch.tensor(x), 3, 2, 1, return_indices=True)
    (got,) = interpreted(path, x)
    np.testing.assert_array_equal(got, functional.max_unpool3d(y, indices, 3, 2, 1, x.shape))


def test_an_index_out_of_range_is_skipped(tmp_path):
    s, shape = Sketch(), ("n", 1, "w")
    y = s.MaxUnpool(s.input("x", shape), s.input("at", shape, np.int64), kernel_shape=[1])
    model = tvm_ops.load_model(s.save(tmp_path / "wild.onnx", y))
    got = model(np.float32([[[1, 2, 3, 4, 5, 6]]]), np.array([[[-1, 6, 2**32 + 1, -(2**63), 2, 2]]]))
    np.testing.assert_array_equal(got, [[[0, 0, 6, 0, 0, 0]]])
