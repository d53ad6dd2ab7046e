"""What is fused with what, and the operators that stand between convolutions."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.torch_models import Custom, agrees, kernels, trains_alike
from tvm_ops.torch import optimize


def upsampled_and_joined(m, x):
    skip = F.relu(m.norm(m.a(x)))
    return m.mix(torch.cat([F.interpolate(m.b(F.avg_pool3d(x, 2)), scale_factor=2), skip], 1))


def gated(m, x):
    y = m.a(x)
    return y * F.adaptive_avg_pool3d(y, 1).sigmoid() - x


# A model's body, and the passes over memory that it should take.
FUSED = [
    (
        upsampled_and_joined,
        ["conv3d", "avg_pool3d", "conv3d", "interpolate + group_norm + relu + cat + conv3d"],
    ),
    (lambda m, x: F.gelu(m.b(y := m.a(x))) + y, ["conv3d", "conv3d + gelu + add", "reorder"]),
    (lambda m, x: m.a(F.pad(m.b(x), (1, 0, 0, 2))), ["conv3d", "conv3d"]),
    (
        lambda m, x: m.mix(torch.cat([F.pad(m.a(x), (0,) * 6, "replicate"), torch.as_tensor(m.b(x))], 1)),
        ["conv3d", "conv3d", "cat + conv3d"],
    ),
    (lambda m, x: F.pad(m.a(x), (1, 0, 0, 2, 1, 1), "reflect"), ["conv3d", "pad"]),
    (
        lambda m, x: F.max_pool3d(F.instance_norm(m.a(x)).relu(), 2),
        ["conv3d", "instance_norm + relu + max_pool3d", "reorder"],
    ),
    (gated, ["conv3d", "adaptive_avg_pool3d", "sigmoid", "mul + sub"]),
]
DIFFERENTIABLE = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "elu": lambda y: F.elu(y, 0.5),
    "softmax": lambda y: y.softmax(1),
    "interpolate": lambda y: F.interpolate(y, (5, 9, 4), mode="trilinear"),
    "layer_norm": lambda y: F.layer_norm(y.permute(0, 2, 3, 4, 1), (4,), torch.arange(4.0)),
}


@pytest.mark.parametrize(("body", "passes"), FUSED)
def test_fusions(body, passes, x):
    model = Custom(body)
    model.mix = nn.Conv3d(8, 4, 1)
    agrees(fast := optimize(model), model, x)
    assert kernels(fast) == passes


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_operator_and_its_gradient(name, x):
    model = Custom(lambda m, x: DIFFERENTIABLE[name](m.norm(m.a(x))) * 8)
    # Normalising four channels magnifies the convolution's rounding 300 times, and Winograd's is larger.
    fast = optimize(copy.deepcopy(model), algorithm="direct")
    trains_alike(fast, model, x)
    assert name in kernels(fast)
    agrees(fast, model, x)
    assert name in " ".join(kernels(fast))
