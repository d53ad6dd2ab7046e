"""A library's products and attention take their sizes in each call."""

import pytest

import tvm_ops
from support.onnx_models import OPEN, Sketch, assert_close, expected, volume
from tvm_ops.export.size_classes import classes_of_steps
from tvm_ops.machine.detection import host_machine
from tvm_ops.onnx.reading import read_model
from tvm_ops.problem.sizes import evaluator


def test_a_library_takes_any_batch_and_tokens(tmp_path):
    s = Sketch()
    x, bias = s.input("x", ("n", 2, "tokens", 6)), s.input("bias", (1, 2, "tokens", "tokens"))
    y = s.MatMul(s.Softmax(s.Add(s.MatMul(x, s.Transpose(x, perm=[0, 1, 3, 2])), bias)), x)
    path = s.save(tmp_path / "m.onnx", s.MatMul(s.Transpose(y, perm=[0, 1, 3, 2]), x))
    assert {"attention", "batched_product"} <= {step.problem.op for step in read_model(path).program.steps}
    model = tvm_ops.load_model(tvm_ops.export(path, tmp_path / "libnet.so", isa=host_machine().isa))
    for batch, tokens in ((1, 1), (3, 2), (2, 37), (1, 1100)):
        inputs = volume(batch, 2, tokens, 6), volume(1, 2, tokens, tokens)
        assert_close(model(*inputs), expected(path, *inputs)[0])


def gram_matrix(s, x):
    rows = s.Reshape(x, [0, 0, -1])
    return s.MatMul(rows, s.Transpose(rows, perm=[0, 2, 1]))


def learnt_queries(s, x):
    rows = s.Reshape(x, [0, 0, -1])
    return s.MatMul(s.Softmax(s.MatMul(s.weight(2, 3), rows)), s.Transpose(rows, perm=[0, 2, 1]))


def pairs(s, x):
    first, second = (s.Slice(x, [start], [2**62], [0], [2]) for start in (0, 1))
    return s.MaxPool(s.Sub(first, second), kernel_shape=[2] * 3, strides=[2] * 3)


@pytest.mark.parametrize("build", [gram_matrix, learnt_queries, pairs])
def test_classes_serve_sums_over_a_volume_and_batches_of_pairs(build, tmp_path):
    s, machine = Sketch(), host_machine()
    source = read_model(s.save(tmp_path / "m.onnx", build(s, s.input("x", ("n", 3, *OPEN[2:])))))
    classes = [each[machine] for each in classes_of_steps(source, [machine])]
    for shape in ((2, 3, 2, 2, 2), (4, 3, 9, 2, 33), (2, 3, 64, 64, 64)):
        value = evaluator(shape)
        for step, own in zip(source.at([shape])[0].steps, classes, strict=True):
            chosen = next(each for each in own if all(value(room) >= 0 for room in each.conditions))
            assert chosen.kind.holds(step.problem)
