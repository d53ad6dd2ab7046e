"""What exporters write for the layers of a transformer: its values, and the kernels that it takes."""

import math

import pytest

from support.onnx_models import Sketch, assert_close, expected, interpreted, volume
from tvm_ops.onnx.reading import read_model


def kernels_of(build, shape, folder, opset=20, opened=()):
    """After a check of the model's values."""
    s, x = Sketch(opset), volume(*shape)
    declared = [f"size{axis}" if axis in opened else size for axis, size in enumerate(shape)]
    path = s.save(folder / "m.onnx", build(s, s.input("x", declared)))
    assert_close(interpreted(path, x)[0], expected(path, x)[0])
    return [step.problem.op for step in read_model(path).program.steps]


def spelt_out_norm(s, x, axis=-1, variance_axis=None, vector=(6,)):
    centred = s.Sub(x, s.ReduceMean(x, axes=[axis]))
    variance = s.ReduceMean(s.Pow(centred, 2.0), axes=[variance_axis or axis])
    y = s.Div(centred, s.Sqrt(s.Add(variance, 0.01)))
    return s.Add(s.Mul(y, s.weight(*vector)), s.weight(*vector))


def linear(s, x, channels, filters):
    return s.Add(s.weight(filters), s.MatMul(x, s.weight(channels, filters)))


@pytest.mark.parametrize("opened", [(), (0, 1)])
def test_a_perceptron_of_an_old_opset_takes_three_kernels(opened, tmp_path):
    def perceptron(s, x):
        x = linear(s, x, 6, 6)
        y = linear(s, spelt_out_norm(s, x), 6, 12)
        y = s.Mul(s.Mul(y, s.Add(s.Erf(s.Div(y, math.sqrt(2))), 1.0)), 0.5)
        return s.Add(x, linear(s, y, 12, 6))

    kernels = kernels_of(perceptron, (2, 5, 6), tmp_path, 13, opened)
    assert [each for each in kernels if each != "strided_copy"] == ["conv", "layer_norm", "conv", "conv"]


def test_a_normalisation_of_the_first_channels_is_one_kernel(tmp_path):
    def norm(s, x):
        return spelt_out_norm(s, x, 1, vector=(6, 1, 1, 1))

    assert kernels_of(norm, (2, 6, 3, 4, 5), tmp_path, 13, (0, 2, 3, 4)) == ["layer_norm"]


@pytest.mark.parametrize("options", [{"variance_axis": 1}, {"vector": (6, 1)}])
def test_what_only_resembles_a_normalisation_keeps_its_values(options, tmp_path):
    assert len(kernels_of(lambda s, x: spelt_out_norm(s, x, **options), (2, 6, 6), tmp_path, 13)) > 1
