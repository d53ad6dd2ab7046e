"""tvm_ops.torch.export, and what PyTorch's exporter writes."""

import numpy as np
import pytest
import torch
from onnx_models import assert_close, interpret, volume
from torch import nn
from torch.nn import functional as F

import tvm_ops.torch
from tvm_ops.machine.detection import host_machine
from tvm_ops.torch.tracing import traced

EXAMPLE = torch.zeros(1, 1, 8, 8, 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.norm = nn.Conv3d(1, 4, 3, 2, 1), nn.GroupNorm(2, 4)
        self.head, self.batch = nn.Conv3d(5, 2, 1), nn.BatchNorm3d(2)

    def forward(self, scan, prior):
        low = F.gelu(self.norm(self.down(scan)))
        y = torch.cat([F.interpolate(low, size=scan.shape[2:], mode="trilinear"), prior], 1)
        return self.batch(self.head(y)).softmax(1), low.mean((2, 3, 4))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


class ScaledBySize(nn.Conv3d):
    """The exporter folds the size into the weight, so the nodes do not show it."""

    def forward(self, x):
        return F.conv3d(x, self.weight / int(x.shape[2]))


def test_a_library_takes_other_sizes_and_the_model_is_left_alone(tmp_path):
    """A last window that passes the end is averaged as in PyTorch, not as in ONNX."""
    model = Function(nn.Sequential(nn.BatchNorm3d(1), nn.Dropout(), nn.AvgPool3d(2, ceil_mode=True)))
    model.function[1].eval()
    path = tvm_ops.torch.export(model, EXAMPLE, tmp_path / "libnet.so", isa=host_machine().isa)
    assert [each.training for each in model.function] == [True, False, True]
    assert path.with_name("net.h").is_file()
    x = volume(2, 1, 4, 10, 7)
    assert_close(tvm_ops.load_model(path)(x), model.eval()(torch.from_numpy(x)).detach().numpy())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "form", [lambda net: net, tvm_ops.torch.optimize, lambda net: torch.jit.trace(net, (EXAMPLE, EXAMPLE))]
)
def test_batch_and_spatial_sizes_stay_open(form):
    source = traced(form(Net().eval()), (EXAMPLE, EXAMPLE))
    shape = ("batch", 1, "depth", "height", "width")
    assert source.inputs == (("scan", "float32", shape), ("prior", "float32", shape))
    arrays = [volume(2, 1, 5, 6, 9, seed=seed) for seed in (1, 2)]
    wanted = Net().eval().double()(*(torch.from_numpy(each).double() for each in arrays))
    for got, want in zip(interpret(source, *arrays), wanted, strict=True):
        assert_close(got, want.detach().numpy())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / int(x.shape[2]),
        lambda x: x.reshape(1, 512).relu(),
        lambda x: x * len(x),
        nn.AdaptiveAvgPool3d(2),
        ScaledBySize(1, 1, 1),
    ],
)
def test_a_size_that_became_a_constant_is_not_left_open(function):
    with pytest.warns(UserWarning, match="only the example's sizes"):
        source = traced(Function(function), (EXAMPLE,))
    assert source.inputs[0].shape == EXAMPLE.shape
    x = volume(*EXAMPLE.shape)
    assert_close(interpret(source, x)[0], function(torch.from_numpy(x)).detach().numpy())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("model", "example", "error", "message"),
    [
        (np.sin, EXAMPLE, TypeError, "model must be"),
        (nn.ReLU(), EXAMPLE.numpy(), TypeError, "example must be"),
        (Function(lambda x: x.cos().sin()), EXAMPLE, ValueError, "cannot export Function.*Cos.*Sin"),
        (Function(torch.lgamma), EXAMPLE, ValueError, "cannot export Function.*lgamma"),
        (Function(lambda x: x - x.max().item()), EXAMPLE, ValueError, "values of its input into constants"),
        (Function(lambda x: x + x.relu().data), EXAMPLE, ValueError, "values of its input into constants"),
    ],
)
def test_what_cannot_be_exported_is_named(model, example, error, message, tmp_path):
    with pytest.raises(error, match=message):
        tvm_ops.torch.export(model, example, tmp_path / "libnet.so")
    assert not any(tmp_path.iterdir())
