"""`precision=` on operators, workloads and ONNX models. tests/torch/test_torch_precision.py has PyTorch's."""

import json
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import tvm_ops
from support.onnx_models import SAME, Sketch, volume
from tvm_ops import reference
from tvm_ops.cli import main
from tvm_ops.graph.options import Options
from tvm_ops.machine.detection import host_machine
from tvm_ops.onnx.reading import read_model
from tvm_ops.ops.call import resolved
from tvm_ops.problem.conv import is_half
from tvm_ops.tuning.test_inputs import TestInputs as Inputs
from tvm_ops.workloads.files import layers_of, to_text

LAYER = {"op": "conv3d", "in_channels": 64, "out_channels": 64, "size": 12, "kernel": 3, "padding": 1}
LAYER |= {"layout": "NDHWC"}
X, WEIGHT = volume(1, 12, 12, 12, 64), Sketch().weight(64, 64, 3, 3, 3)
CALL = {"padding": 1, "layout": "NDHWC"}
needs_half = pytest.mark.skipif(
    host_machine().name == "avx512", reason="AVX-512 without VNNI stays in float32"
)


def halves(op, *arrays, **options):
    return [is_half(request.problem) for request in resolved(op, *arrays, **options)[0]]


@pytest.mark.parametrize("op", ["conv3d", "deconv3d"])
def test_the_forward_pass_and_the_input_gradient_take_it(op):
    half = CALL | {"precision": "half"}
    assert halves(op, X, WEIGHT, **CALL) == [False]
    assert halves(op, X, WEIGHT, **half) == [True]
    assert halves(f"{op}_backward_data", X, WEIGHT, X.shape, **half) == [True]
    assert halves(f"{op}_backward_weights", X, X, WEIGHT.shape, **half) == [False]
    assert halves(f"{op}_backward", X, X, WEIGHT, **half) == [True, False, False]


@pytest.mark.parametrize(
    "changes",
    [{"kernel": 1}, {"kernel": 2, "stride": 2}, {"groups": 64}, {"dtype": "float64"}, {"dtype": "int8"}],
)
def test_a_layer_that_cannot_gain_is_the_same_problem(changes):
    single, half = layers_of([LAYER | changes, LAYER | changes | {"precision": "half"}])
    assert single.problems == half.problems


def test_a_workload_file_keeps_it():
    (layer,) = layers_of([LAYER | {"precision": "Half"}])
    kernel = {"op": "kernel", "computes": layer.problem("forward").to_json()}
    again, recorded = layers_of([*json.loads(to_text([layer])), kernel])
    assert again == layer and is_half(recorded.problem("run"))
    assert not is_half(recorded.in_precision("single").problem("run"))
    kernel["computes"]["precision"] = "quarter"
    with pytest.raises(ValueError, match="precision must be one of"):
        layers_of([kernel])


def test_a_bad_value_is_named(tmp_path, capsys):
    for call in (
        lambda value: tvm_ops.conv3d(X, WEIGHT, precision=value, **CALL),
        lambda value: tvm_ops.load_model(tmp_path / "m.onnx", precision=value),
        lambda value: tvm_ops.export([LAYER], tmp_path / "libm.so", precision=value),
        lambda value: tvm_ops.segment(tmp_path, tmp_path, tmp_path, precision=value),
    ):
        with pytest.raises(ValueError, match="precision must be one of 'single', 'half', not 'fp16'"):
            call("fp16")
        with pytest.raises(TypeError, match="precision"):
            call(16)
    for command in ("run", "segment", "export", "tune", "bench"):
        with pytest.raises(SystemExit):
            main([command, "--precision", "fp16"])
        assert "--precision: invalid choice: 'fp16'" in capsys.readouterr().err


def onnx_model(path, dtype=np.float32, stored=np.float32):
    s, code = Sketch(), TensorProto.FLOAT16 if dtype == np.float16 else TensorProto.FLOAT
    x = s.Transpose(s.input("x", X.shape, dtype), perm=[0, 4, 1, 2, 3])
    y = s.Conv(x, s.Cast(WEIGHT.astype(stored), to=code), **SAME)
    return s.save(path, s.Transpose(y, perm=[0, 2, 3, 4, 1]), dtype=code)


@pytest.mark.parametrize(
    ("dtype", "asked", "wanted"),
    [
        ("float32", None, False),
        ("float32", "half", True),
        ("float16", None, True),
        ("float16", "single", False),
    ],
)
def test_a_float16_model_takes_it_by_itself_but_not_one_that_only_stores_float16(
    tmp_path, dtype, asked, wanted
):
    source = read_model(onnx_model(tmp_path / "m.onnx", np.dtype(dtype), np.float16))
    steps = Options(precision=asked).applied_to(source).program.steps
    assert any(is_half(step.problem) for step in steps) == wanted


def test_the_tuner_checks_by_the_bound_of_each_precision():
    (layer,) = layers_of([LAYER | {"size": 4}])
    single = layer.problem("forward")
    (right,) = reference.evaluate(single, reference.make_inputs(single))
    noise = np.sign(volume(*right.shape)) * np.sqrt(np.square(right).mean())
    half = Inputs(replace(single, precision="half"))
    assert half.check([right + 5e-4 * noise]) is None
    assert "RMS" in half.check([right + 2e-3 * noise])
    assert Inputs(single).check([right + 5e-4 * noise])


def rms_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@needs_half
def test_an_operator_a_model_and_its_library_run_in_half(tmp_path, capsys):
    path, library = onnx_model(tmp_path / "m.onnx"), tmp_path / "libm.so"
    (layer,) = layers_of([LAYER])
    (want,) = reference.evaluate(layer.problem("forward"), [np.moveaxis(X, -1, 1), WEIGHT])
    want = np.moveaxis(want, 1, -1)
    assert tvm_ops.explain("conv3d", X, WEIGHT, precision="half", **CALL).precision == "half"
    assert 2e-5 < rms_error(tvm_ops.conv3d(X, WEIGHT, precision="half", **CALL), want) < 1e-3
    assert (
        main(["export", str(path), "-o", str(library), "--precision", "half", "--isa", host_machine().isa])
        == 0
    )
    for source, asked in ((path, "half"), (library, "half"), (library, None)):
        model = tvm_ops.load_model(source, precision=asked)
        assert 2e-5 < rms_error(model(X), want) < 1e-3
        assert [row.kernel for row in model.report()] == ["winograd_half"]
    assert main(["inspect", str(library)]) == 0 and "winograd_half" in capsys.readouterr().out
    with pytest.raises(ValueError, match="holds half-precision kernels: export it again"):
        tvm_ops.load_model(library, precision="single")


@needs_half
def test_a_single_bundle_serves_half_but_not_the_reverse(tmp_path):
    def explained(precision):
        return tvm_ops.explain("conv3d", X, WEIGHT, precision=precision, **CALL)

    layers, isa = [LAYER | {"passes": ["forward"]}], host_machine().isa
    with tvm_ops.load_bundle(tvm_ops.export(layers, tmp_path / "libs.so", isa=isa), strict=True):
        assert explained("half").precision == "single"
    with tvm_ops.load_bundle(
        tvm_ops.export(layers, tmp_path / "libh.so", isa=isa, precision="half"), strict=True
    ):
        assert explained("half").precision == "half"
        with pytest.raises(RuntimeError, match="no loaded bundle holds"):
            explained("single")
