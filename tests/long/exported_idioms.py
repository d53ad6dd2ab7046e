"""Model code from both exporters, against PyTorch: python -m long.exported_idioms [NAME...]

Steps run on their references, or with --kernels on their kernels.
"""

import argparse
import itertools
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import tvm_ops
from support.onnx_models import interpreted

TABLE = torch.tensor([5, 9, 200])
OPEN_AXES = (0, 2, 3, 4)


def to_slices(x):
    y = x.clone()
    y[..., 1:3] = x[..., :2] * 2
    y[:, 0] = 1
    y[:, :, 1:-1, ::2] += x[:, :, 2:, ::2]
    return y


def under_masks(x):
    y, mask = x.clone(), x > 0.5
    y[mask] = x[mask] * 2
    y[y < -1] = 7
    return y


def grid(x):
    places = torch.meshgrid([torch.arange(size) for size in x.shape[2:]], indexing="ij")
    return (
        x
        + torch.stack(places).float()
        + (torch.arange(0, 2 * x.shape[-1], 2).float() * 0.1).sin() / x.shape[2]
    )


def lookups(x):
    labels = x.argmax(1, keepdim=True)
    hot = functional.one_hot(labels, 3)[..., 1] + torch.zeros_like(x).scatter_(1, labels, 1.0)
    return TABLE[labels] + x.gather(1, labels) + hot + x.index_select(3, torch.arange(x.shape[3]) // 2)


def integers(x):
    whole = (x * 100).to(torch.int16).flip(2).to(torch.int32)
    return (
        (whole % 5 + torch.fmod(whole, 3)).abs().clamp(0, 4).amax(1) + (whole > 3).sum(1) + (whole & 6).sum()
    )


def truths(x):
    return ((x > 0) ^ (x < 1)).any(1) & (x.argmax(1) == 2) | x[:, 0].log().isnan()


def functions(x):
    return x.sign() + x.cumsum(2) + x.tril() + x.prod(1, True) + x.logsumexp(1, True) + x % 0.7 + x.atan()


IDIOMS = {
    each.__name__: each for each in (to_slices, under_masks, grid, lookups, integers, truths, functions)
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(IDIOMS))
    parser.add_argument("--kernels", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    example, other = torch.randn(2, 3, 6, 5, 7), torch.randn(3, 3, 8, 7, 9)
    opening = {
        False: {"dynamic_axes": {"x": {axis: f"axis{axis}" for axis in OPEN_AXES}}},
        True: {"dynamic_shapes": (dict.fromkeys(OPEN_AXES, torch.export.Dim.AUTO),)},
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, dynamo, opened in itertools.product(options.names, (False, True), (False, True)):
            path, x = Path(folder, "model.onnx"), other if opened else example
            torch.onnx.export(
                Model(IDIOMS[name]).eval(), (example,), path, dynamo=dynamo, input_names=["x"],
                opset_version=18, verbose=False, **opening[dynamo] if opened else {},
            )  # fmt: skip
            got = tvm_ops.load_model(path)(x.numpy()) if options.kernels else interpreted(path, x.numpy())[0]
            np.testing.assert_allclose(got, IDIOMS[name](x).numpy(), atol=1e-4, strict=True, err_msg=name)
            print(name, "dynamo" if dynamo else "script", "open" if opened else "fixed", "ok")


if __name__ == "__main__":
    main()
