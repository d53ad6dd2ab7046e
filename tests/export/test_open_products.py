"""A library's products and attention take their sizes in each call."""

import tvm_ops
from support.onnx_models import Sketch, assert_close, expected, volume
from tvm_ops.machine.detection import host_machine
from tvm_ops.onnx.reading import read_model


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
