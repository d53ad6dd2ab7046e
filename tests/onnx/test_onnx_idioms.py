"""What exporters write for a line of a model's code: its values, and the kernels that it takes."""

import pytest

from support.onnx_models import Sketch, assert_close, branch, expected, interpreted, volume
from tvm_ops.onnx.reading import read_model

SHAPE = ("n", 4, "d", "h", "w")


def stack(s, x, axis):
    return s.Concat(s.Unsqueeze(x, [axis]), s.Unsqueeze(s.Exp(x), [axis]), axis=axis)


def crop(s, x):
    for axis in (2, 3, 4):
        x = s.Slice(x, [1], [-1], [axis])
    return x


def shuffle(s, x):
    batch, size = s.Shape(x, end=1), s.Shape(x, start=2)
    y = s.Transpose(s.Reshape(x, s.Concat(batch, [2, 2], size, axis=0)), perm=[0, 2, 1, 3, 4, 5])
    return s.Conv(s.Reshape(y, s.Concat(batch, [-1], size, axis=0)), s.weight(1, 4, 1, 1, 1))


def spectral_norm(s, x):
    weight = s.weight(2, 4, 1, 1, 1)
    return s.Conv(x, s.Div(weight, s.MatMul(s.weight(2), s.MatMul(s.Flatten(weight), s.weight(4)))))


def standardised_weight(s, x):
    weight = s.weight(2, 4, 1, 1, 1)
    return s.Conv(x, s.Tanh(s.Sub(weight, s.ReduceMean(weight, [1, 2, 3, 4]))))


def choice(s, x, channels):
    holds = s.Equal(s.Gather(s.Shape(x), 1), channels)
    return s.If(holds, then_branch=branch("Exp", x), else_branch=branch("Add", x, s.Abs(x)))


IDIOMS = {
    "crop": (crop, ["strided_copy"]),
    "crop twice": (lambda s, x: crop(s, s.Slice(x, [-1], [-9], [3], [-1])), None),
    "mean of a view": (lambda s, x: s.ReduceMean(s.Reshape(x, [0, 0, -1]), [2]), ["adaptive_pool"]),
    "mean of groups": (lambda s, x: s.ReduceMean(s.Reshape(x, [0, 2, -1]), [2]), None),
    "maximum of channels": (lambda s, x: s.ReduceMax(x, [1]), None),
    "maximum of items and channels": (lambda s, x: s.ReduceMax(x, [0, 1]), None),
    "maximum of channels and rows": (lambda s, x: s.ReduceMax(x, [1, 3], keepdims=0), None),
    "expanded gate": (
        lambda s, x: s.Mul(x, s.Expand(s.GlobalMaxPool(x), s.Shape(x))),
        ["adaptive_pool", "elementwise"],
    ),
    "expanded alone": (lambda s, x: s.Exp(s.Expand(s.GlobalMaxPool(x), s.Shape(x))), None),
    "zeros like": (lambda s, x: s.Max(x, s.CastLike(s.ConstantOfShape(s.Shape(x)), x)), ["elementwise"]),
    "stack": (lambda s, x: stack(s, x, 2), None),
    "mean of a stack": (lambda s, x: s.ReduceMean(stack(s, x, 0), [0], keepdims=0), ["elementwise"]),
    "sum of a stack": (lambda s, x: s.ReduceSum(stack(s, x, 5), [5]), ["elementwise"]),
    "maximum of a stack": (lambda s, x: s.ReduceMax(stack(s, x, 1), [1]), ["elementwise"]),
    "sum across a stack": (lambda s, x: s.ReduceSum(stack(s, x, 1), [2]), None),
    "shuffle": (shuffle, None),
    "spectral norm": (spectral_norm, ["conv"]),
    "standardised weight": (standardised_weight, ["conv"]),
    "then": (lambda s, x: choice(s, x, 4), ["elementwise"]),
    "else": (lambda s, x: choice(s, x, 1), ["elementwise"]),
}


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.parametrize("opened", [True, False])
def test_an_idiom_is_right_and_takes_few_kernels(name, opened, tmp_path):
    (build, kernels), s, x = IDIOMS[name], Sketch(), volume(3, 4, 5, 6, 7)
    path = s.save(tmp_path / "m.onnx", build(s, s.input("x", SHAPE if opened else x.shape)))
    assert_close(interpreted(path, x)[0], expected(path, x)[0])
    if kernels:
        assert [step.problem.op for step in read_model(path).program.steps] == kernels


def test_keras_upsampling_of_a_fixed_size_is_done_as_a_convolution_loads(tmp_path):
    s, x = Sketch(), volume(1, 2, 3, 4, 5)
    y = s.Transpose(s.Abs(s.input("x", x.shape)), perm=[0, 2, 3, 4, 1])
    for axis, size in enumerate(x.shape[2:], 1):
        cells = s.Split(y, axis=axis, num_outputs=size, outputs=size)
        y = s.Concat(*(cell for cell in cells for _ in range(2)), axis=axis)
    path = s.save(tmp_path / "m.onnx", s.Conv(s.Transpose(y, perm=[0, 4, 1, 2, 3]), s.weight(3, 2, 3, 3, 3)))
    assert_close(interpreted(path, x)[0], expected(path, x)[0])
    assert read_model(path).program.steps[-1].problem.prologue.parts[0].upsampling == (2, 2, 2)


@pytest.mark.parametrize(
    ("axis", "inner", "message"),
    [
        (0, ("Exp", "x"), "If with a condition that is not constant"),
        (1, ("Det", "x"), r"not supported: Det \(node 'inner'\)$"),
        (1, ("Exp", "lost"), "tensor 'lost' is missing"),
        (1, ("Exp", "inner"), "cycle"),
    ],
)
def test_a_branch_that_cannot_run_is_refused(axis, inner, message, tmp_path):
    s = Sketch()
    holds = s.Equal(s.Gather(s.Shape(s.input("x", SHAPE)), axis), 4)
    y = s.If(holds, then_branch=branch(*inner), else_branch=branch("Identity", "x"))
    with pytest.raises(ValueError, match=message):
        read_model(s.save(tmp_path / "m.onnx", s.Relu(y)))
