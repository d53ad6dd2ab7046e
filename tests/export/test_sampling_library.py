"""A library with open sizes that dequantises, convolves bytes, unpools and warps."""

import numpy as np
import torch
from torch.nn import functional

import tvm_ops
from support.onnx_models import HALVING, Sketch, assert_close, volume


def test_it_gives_pytorchs_values_at_any_size(tmp_path):
    s, taps = Sketch(), np.int8([[3, -70], [127, 1], [-9, 40]]).reshape(3, 2, 1, 1, 1)
    x, grid = s.input("x", ("n", 2, "d", "h", "w"), np.uint8), s.input("grid", ("n", "D", "H", "W", 3))
    y = s.Conv(s.DequantizeLinear(x, 1 / 8, np.uint8(99)), s.DequantizeLinear(taps, 1 / 64))
    y = s.GridSample(s.MaxUnpool(*s.MaxPool(y, **HALVING, outputs=2), **HALVING), grid)
    tvm_ops.export(s.save(tmp_path / "m.onnx", y), tmp_path / "libm.so", isa=["generic"], progress=False)
    model = tvm_ops.load_model(tmp_path / "libm.so")
    for batch, size, out in ((1, (2, 2, 2), (1, 1, 1)), (2, (4, 6, 38), (3, 7, 20))):
        x = np.random.default_rng(0).integers(0, 256, (batch, 2, *size), np.uint8)
        grid = volume(batch, *out, 3) / 2
        y = functional.conv3d((torch.tensor(x).double() - 99) / 8, torch.tensor(taps).double() / 64)
        y = functional.max_unpool3d(*functional.max_pool3d(y, 2, return_indices=True), 2)
        want = functional.grid_sample(y, torch.tensor(grid).double(), align_corners=False)
        assert_close(model(x, grid), want.numpy())
