"""Quantised models, against PyTorch. Scales that are powers of two make every sum exact, and many ties."""

from random import Random

import numpy as np
import pytest
import torch
from torch.nn import functional

import tvm_ops
from support.onnx_models import Sketch, assert_close, interpret, plans, volume
from tvm_ops.onnx.reading import read_model
from tvm_ops.problem.conv import Conv

ZEROS = [*np.uint8([0, 0, 3, 128, 200]), *np.int8([0, 0, -128, -7, 20])]


def steps(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return (np.rint(x / scale) + zero).clip(limits.min, limits.max)


class Both:
    """Adds each layer to a sketch, as ONNX Runtime's quantiser writes it, and computes it in float64."""

    def __init__(self, x, seed=0):
        self.sketch, self.random = Sketch(), np.random.default_rng(seed)
        self.input = self.sketch.input("x", ("n", x.shape[1], "d", "h", "w")), torch.tensor(x).double()

    def pair(self, x, scale, zero):
        name = self.sketch.DequantizeLinear(self.sketch.QuantizeLinear(x[0], scale, zero), scale, zero)
        return name, torch.tensor((steps(x[1].numpy(), scale, zero) - zero) * scale)

    def layer(self, x, filters, kernel=3, stride=1, groups=1, transposed=False, axis=None, zero=ZEROS[5]):
        s, channels, pad = self.sketch, x[1].shape[1], (kernel - 1) // 2
        leading = (channels, filters // groups) if transposed else (filters, channels // groups)
        stored = self.random.integers(-100, 128, (*leading, kernel, kernel, kernel)).astype(zero.dtype)
        scale = 2.0 ** self.random.integers(-10, -7, () if axis is None else leading[axis])
        weight = s.DequantizeLinear(stored, scale, np.full(scale.shape, zero), axis=axis or 0)
        taps = (stored.astype(float) - zero) * scale.reshape(-1, *[1] * (4 - (axis or 0)))
        bias = self.random.integers(-900, 900, filters, np.int32)
        options = {"strides": [stride] * 3, "pads": [pad] * 6, "group": groups}
        name = (s.ConvTranspose if transposed else s.Conv)(
            x[0], weight, s.DequantizeLinear(bias, 2.0**-10), **options
        )
        function = functional.conv_transpose3d if transposed else functional.conv3d
        return name, function(x[1], torch.tensor(taps), torch.tensor(bias / 1024), stride, pad, groups=groups)

    def normalized(self, x):
        gamma, beta, mean = (self.random.choice([-0.5, 1, 2], x[1].shape[1]) for _ in range(3))
        name = self.sketch.BatchNormalization(x[0], gamma, beta, mean, np.full_like(mean, 3), epsilon=1.0)
        gamma, beta, mean = (torch.tensor(each).reshape(-1, 1, 1, 1) for each in (gamma, beta, mean))
        return name, (x[1] - mean) / 2 * gamma + beta

    def activated(self, x, slope):
        name = self.sketch.LeakyRelu(x[0], alpha=slope) if slope else self.sketch.Relu(x[0])
        return name, functional.leaky_relu(x[1], slope)

    def joined(self, *parts):
        names, values = zip(*parts, strict=True)
        return self.sketch.Concat(*names, axis=1), torch.cat(values, 1)


def convolutions(source):
    return [step.problem for step in source.program.steps if isinstance(step.problem, Conv)]


def test_random_layers_are_exact(tmp_path):
    kinds = set()
    for seed in range(120):
        random, x = Random(seed), volume(2, 4, 3, 4, 5, seed=seed)
        both = Both(x, seed)
        y = both.pair(both.input, 1 / 16, random.choice(ZEROS))
        if random.random() < 0.3:
            y = both.pair(
                both.joined(y, both.pair(both.input, 1 / 4, ZEROS[2])), 1 / 16, random.choice(ZEROS)
            )
        y = both.layer(
            y, 8, random.choice((1, 2, 3)), random.choice((1, 2)), random.choice((1, 1, 2, 4)),
            random.random() < 0.3, random.choice((None, 0, 0, 1)),
            random.choice((*np.int8([0, 0, 0, 3]), *np.uint8([128, 3]))),
        )  # fmt: skip
        y = both.normalized(y) if random.random() < 0.3 else y
        y = both.activated(y, random.choice((0, 0.25))) if random.random() < 0.5 else y
        y = (
            both.pair(y, random.choice((1 / 64, 1 / 1024)), random.choice(ZEROS))
            if random.random() < 0.8
            else y
        )
        source = read_model(both.sketch.save(tmp_path / "layer.onnx", y[0]))
        np.testing.assert_array_equal(interpret(source, x)[0], y[1], f"seed {seed}")
        kinds |= {(each.source.dtype, each.weight_dtype, each.target.dtype) for each in convolutions(source)}
    assert kinds >= {("uint8", "int8", "uint8"), ("int8", "int8", "float32"), ("float32", "float32", "uint8")}


def quantized_unet(both):
    x = both.pair(both.input, 1 / 32, np.int8(-5))
    skip = both.pair(both.activated(both.normalized(both.layer(x, 8, axis=0)), 0), 1 / 32, np.int8(-128))
    up = both.pair(
        both.layer(both.pair(both.layer(skip, 8, 2, 2), 1 / 8, ZEROS[0]), 8, 2, 2, transposed=True),
        1 / 4,
        ZEROS[3],
    )
    return both.layer(both.pair(both.joined(skip, up), 1 / 8, np.int8(10)), 2, 1)


def test_a_network_runs_on_bytes_and_is_exact(tmp_path):
    both = Both(x := volume(1, 4, 6, 4, 10))
    name, want = quantized_unet(both)
    source = read_model(path := both.sketch.save(tmp_path / "unet.onnx", name))
    assert {(each.source.dtype, each.weight_dtype) for each in convolutions(source)} == {("uint8", "int8")}
    floats = [step for step in source.program.steps if step.problem.outputs[0].dtype == "float32"]
    assert len(floats) <= 2
    np.testing.assert_array_equal(tvm_ops.load_model(path)(x), want)


@pytest.mark.parametrize("zero", [np.uint8(3), np.int8([-128, 0, 5])], ids=["per tensor", "per axis"])
def test_rounding_is_that_of_a_division_in_float32(zero, tmp_path):
    scale = np.float32(0.1) * np.float32([1, 3, 0.07] if zero.ndim else 1)
    s = Sketch()
    stored = s.QuantizeLinear(s.input("x", ("n", 3)), scale, zero)
    model = tvm_ops.load_model(
        s.save(tmp_path / "pair.onnx", stored, s.DequantizeLinear(stored, scale, zero), dtype=0)
    )
    ties = (np.arange(-300, 300, dtype=np.float32)[:, None] + 0.5) * scale * np.ones(3, np.float32)
    x = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), np.float32([[np.inf, -np.inf, 3e9]])]
    )
    got, restored = model(x)
    assert got.dtype == zero.dtype
    np.testing.assert_array_equal(got, steps(x, scale, zero))
    np.testing.assert_array_equal(restored, (got.astype(np.float32) - zero) * scale)


class FakeQuantized(torch.nn.Conv3d):
    def forward(self, x):
        scales, zeros = torch.tensor([2, 3, 1.5, 2.5]) / 1000, torch.zeros(4, dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(self.weight, scales, zeros, 0, -128, 127)
        x = torch.fake_quantize_per_tensor_affine(x, 0.03, 61, 0, 127)
        return functional.conv3d(x, weight, self.bias, padding=1)


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_fake_quantisation_takes_the_int8_kernels(tmp_path):
    torch.manual_seed(0)
    model, x, path = FakeQuantized(2, 4, 3), volume(2, 2, 5, 6, 7), tmp_path / "fake.onnx"
    torch.onnx.export(model, (torch.tensor(x),), path, dynamo=False, opset_version=13)
    source = read_model(path)
    assert [each.weight_dtype for each in convolutions(source)] == ["int8"] and plans(source, [x.shape])
    assert_close(interpret(source, x)[0], model(torch.tensor(x)).detach().numpy())


def test_a_sum_that_could_pass_32_bits_stays_in_floats(tmp_path):
    s, zero = Sketch(), np.uint8(0)
    x = s.DequantizeLinear(s.input("x", (1, 70_000), np.uint8), 1.0, zero)
    y = s.MatMul(x, s.DequantizeLinear(np.full((70_000, 2), 127, np.int8), 0.5))
    (got,) = interpret(read_model(s.save(tmp_path / "long.onnx", y)), np.full((1, 70_000), 255, np.uint8))
    assert_close(got, np.full((1, 2), 70_000 * 255 * 63.5))
