"""load_model on ONNX files."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tvm_ops
from support.onnx_models import (
    NETWORKS,
    OPEN,
    Sketch,
    assert_close,
    expected,
    interpreted,
    saved,
    unet,
    volume,
)
from tvm_ops.onnx.reading import read_model

X = volume(1, 1, 6, 8, 10)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(unet, tmp_path_factory.mktemp("unet"))


@pytest.fixture(scope="module")
def model(path):
    return tvm_ops.load_model(path)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("size", [(1, 4, 6, 4), (2, 8, 4, 6)])
def test_one_program_serves_every_size(name, size, tmp_path):
    path = saved(NETWORKS[name], tmp_path)
    sizes = iter(size)
    x = volume(*(each if isinstance(each, int) else next(sizes) for each in read_model(path).inputs[0].shape))
    for got, want in zip(interpreted(path, x), expected(path, x), strict=True):
        assert_close(got, want)


def test_a_deep_chain_of_same_padding_keeps_its_sizes_simple(tmp_path):
    s = Sketch()
    y = s.input("x", OPEN)
    for _ in range(8):
        y = s.Conv(y, s.weight(1, 1, 3, 3, 3), strides=[2] * 3, auto_pad="SAME_UPPER")
    _, shapes = read_model(s.save(tmp_path / "m.onnx", y)).at([(1, 1, 256, 257, 1000)])
    assert shapes == [(1, 1, 1, 2, 4)]


def test_channels_last_graphs_move_no_data(tmp_path):
    assert not any(
        step.problem.op == "reorder" for step in read_model(saved(NETWORKS["keras"], tmp_path)).program.steps
    )


@pytest.mark.parametrize(("scale", "order"), [(1.0, ["pool", "normalize"]), (-1.0, ["normalize", "pool"])])
def test_a_maximum_goes_before_a_normalisation_that_keeps_the_order_of_values(scale, order, tmp_path):
    s = Sketch()
    y = s.InstanceNormalization(s.Conv(s.input("x", OPEN), s.weight(4, 1, 3, 3, 3)), [scale] * 4, s.weight(4))
    path = s.save(tmp_path / "m.onnx", s.MaxPool(s.Relu(y), kernel_shape=[2] * 3))
    assert [step.problem.op for step in read_model(path).program.steps][1:3] == order
    assert_close(interpreted(path, X)[0], expected(path, X)[0])


def test_a_fused_step_has_the_name_of_its_convolution(tmp_path):
    s = Sketch()
    y = s.Conv(s.input("x", OPEN), s.weight(8, 1, 3, 3, 3), name="first")
    y = s.Relu(s.InstanceNormalization(y, s.weight(8), s.weight(8), name="norm"), name="relu")
    source = read_model(s.save(tmp_path / "m.onnx", s.Conv(y, s.weight(8, 8, 3, 3, 3), name="second")))
    fused = [label for label in source.labels if "Conv" in label.operation]
    assert [label.name for label in fused] == ["first", "second"]
    assert not fused[1].operation.startswith("Conv")


def test_kernels_give_the_reference_values(path, model):
    for x in (X, volume(1, 1, 8, 6, 8)):
        for got, want in zip(model(x), expected(path, x), strict=True):
            assert got.dtype == np.float32 and got.flags.c_contiguous
            assert_close(got, want)


def test_inputs_go_by_name_in_any_memory_order_and_from_any_thread(model):
    want = model(X)[0]
    swapped = X.astype(X.dtype.newbyteorder())
    with ThreadPoolExecutor(3) as pool:
        for got, _ in pool.map(lambda x: model(x=x), [X, np.asfortranarray(X), swapped] * 4):
            np.testing.assert_array_equal(got, want)


def test_a_model_describes_itself(path):
    model = tvm_ops.load_model(path)
    assert model.inputs == (("x", "float32", OPEN),)
    assert [(port.dtype, port.shape[:2]) for port in model.outputs] == [
        ("float32", ("n", 2)),
        ("float32", ("n", 4)),
    ]
    with pytest.raises(ValueError, match="has not been called"):
        model.report()
    model(X)
    first = model.report()[0]
    assert (first.name, first.operation, first.shape) == ("stem", "Conv", (1, 4, 6, 8, 10)) and first.ms > 0
    assert first.kernel in repr(model.report())


@pytest.mark.parametrize(
    ("arrays", "named", "error", "message"),
    [
        ([X[0]], {}, ValueError, r"input 'x': float32\[n, 1, d, h, w\] cannot have shape \(1, 6, 8, 10\)"),
        ([volume(1, 2, 4, 4, 4)], {}, ValueError, "input 'x'.* cannot have shape"),
        ([X[:0]], {}, ValueError, "input 'x'.* cannot have shape"),
        ([X[:, :, 1:]], {}, ValueError, r"input 'x' of .*node 'join' \(Concat\).*axis 2 \(4 against 5\)"),
        ([X[:, :, :1]], {}, ValueError, r"\(MaxPool\), an axis would be empty"),
        ([X.astype(np.float64)], {}, TypeError, "input 'x' must be float32, not float64"),
        ([[1.0]], {}, TypeError, "input 'x' must be a NumPy"),
        ([], {}, TypeError, "input 'x' is missing"),
        ([X, X], {}, TypeError, "given 2 arrays"),
        ([X], {"x": X}, TypeError, "twice"),
        ([], {"xx": X}, TypeError, "did you mean 'x'"),
    ],
)
def test_a_bad_input_is_named(model, arrays, named, error, message):
    with pytest.raises(error, match=message):
        model(*arrays, **named)


def test_two_inputs_must_agree_where_they_meet(tmp_path):
    s = Sketch()
    path = s.save(tmp_path / "m.onnx", s.Add(s.input("a", OPEN), s.input("b", (None,) * 5), name="meet"), "a")
    assert_close(interpreted(path, X, X.repeat(2, 1))[0], 2 * X.repeat(2, 1))
    s.inputs[1].type.tensor_type.shape.dim[1].dim_value = 1
    s.save(path, "add0", "a")
    total, same = interpreted(path, X, 2 * X)
    assert_close(total, 3 * X), assert_close(same, X)
    with pytest.raises(ValueError, match=r"input 'a' .* and input 'b' .*'meet'.*axis 4 \(10 against 9\)"):
        interpreted(path, X, X[..., 1:])


def test_float16_weights_stay_small_and_may_lie_beside_the_model(tmp_path):
    s = Sketch()
    weight = s.weight(4, 1, 3, 3, 3).astype(np.float16)
    y = s.Conv(s.input("x", OPEN), s.Cast(weight, to=onnx.TensorProto.FLOAT))
    (tmp_path / "weights").mkdir()
    path = tmp_path / "m.onnx"
    onnx.save(s.model(y), path, save_as_external_data=True, location="weights/all", size_threshold=0)
    assert [each.dtype for each in read_model(path).constants.values()] == [np.float16]
    windows = np.lib.stride_tricks.sliding_window_view(X[:, 0].astype(np.float64), (3, 3, 3), (1, 2, 3))
    assert_close(interpreted(path, X)[0], np.einsum("ndhwijk,fijk->nfdhw", windows, weight[:, 0]))


def test_loading_imports_neither_torch_nor_the_whole_of_onnx(path, python):
    python(f"""
        import sys
        tvm_ops.load_model({str(path)!r})
        assert not {{"torch", "tvm", "onnx"}} & sys.modules.keys()
        import onnx
        onnx.checker.check_graph(onnx.GraphProto(name="still works"))
        assert onnx.load({str(path)!r}).graph.node
    """)
