"""The onnx package's own node tests, for every operator that is claimed.

A test's first input is the model's input, as are later ones for operators that compute on several tensors.
The rest become initializers. Each step's kernel is planned, and it runs by its problem's reference, or with
TVM_OPS_NODE_KERNELS=1 by that kernel, which takes minutes to compile. Operators on sizes and constants
have every input constant.
"""

import functools
import importlib
import itertools
import os
import pkgutil
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

import tvm_ops
from support.onnx_models import interpret, plans
from support.paths import ROOT
from tvm_ops.onnx.document import read_document
from tvm_ops.onnx.reading import Importer, read_model
from tvm_ops.onnx.registry import ON_KNOWN, ON_TENSORS
from tvm_ops.problem.formula import CASTS

SEVERAL_TENSORS = {
    "Add", "And", "Attention", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Concat", "Div", "Einsum",
    "Equal", "Gather", "GatherElements", "GatherND", "Greater", "GreaterOrEqual", "GridSample", "Less",
    "LessOrEqual", "MatMul", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "ReverseSequence",
    "ScatterElements", "ScatterND", "Sub", "Sum", "Where", "Xor", "RotaryEmbedding",
}  # fmt: skip
KNOWN_RESULTS = {"ConstantOfShape", "Shape", "Size"}
NUMBERS = {"bool", "float16", *CASTS}
MEAN = "reduction='mean'"
# What docs/models.md says is refused: the reason that loading gives, and the tests that it holds for.
REFUSED = {
    "training_mode": "training_dropout.*|batchnorm_.*_training_mode",
    "output number 2 in use": "dropout_default_mask.*",
    "antialias=1": "resize_.*_antialias",
    "tf_crop_and_resize": "resize_tf_crop_and_resize.*",
    MEAN: "scatter.*_mean.*",
    "past_key, past_value or nonpad_kv_seqlen": "attention_.*(past|nonpad|padded_kv|ext_cache).*",
    "output number 4 in use": "attention_.*(qk_matmul|gqa_rank4_mask).*",
}
REFUSED_IF_OPEN = {
    "a number of coordinates that is open": "gathernd_example_float32",
    "if its padding is not counted": "averagepool_(2d_precomputed|1d_dilations)_same_upper",
    "keep_aspect_ratio_policy": "resize_(up|down)sample_sizes_nearest_not_(larger|smaller)",
    "output_shape on open sizes": "convtranspose_(output|kernel)_shape",
}
# It alone divides by the cells of a last window that lie past the padding. PyTorch and ONNX Runtime do not.
COUNTS_PAST_THE_PADDING = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@functools.cache
def cases():
    """Importing a module makes its cases."""
    claimed = {name.lower() for name in (*ON_TENSORS, *ON_KNOWN)}
    claimed |= {"batchnorm", "instancenorm", "rangeop", "greaterequal", "lessequal"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in claimed:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    found = {}
    for case in node_cases._NodeTestCases:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            inputs, outputs = (list(map(as_array, each)) for each in case.data_sets[0])
            if case.model.graph.node[0].op_type == "Einsum" and inputs[0].dtype == "f8":
                inputs, outputs = in_floats(case.model, inputs, outputs)
            if all(each is not None and each.dtype.name in NUMBERS for each in (*inputs, *outputs)):
                found.setdefault(case.model.graph.node[0].op_type, []).append((case, inputs, outputs))
    return found


def in_floats(model, inputs, outputs):
    """Einsum is tested on float64."""
    for declared in (*model.graph.input, *model.graph.output):
        declared.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return [each.astype("f") for each in inputs], [each.astype("f") for each in outputs]


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def is_width(case, declared, axis):
    """Those of attention's heads are fixed."""
    return case.name.startswith("test_attention") and axis == len(declared.type.tensor_type.shape.dim) - 1


def saved(case, inputs, free, path, opened=False):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for declared in model.graph.input[: free * opened]:
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            if axis != 1 and dim.dim_value > 1 and not is_width(case, declared, axis):
                dim.dim_param = f"{declared.name}{axis}"
    for declared, array in list(zip(model.graph.input, inputs, strict=True))[free:]:
        model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
    if "layer_normalization" in case.name:  # the other outputs serve training
        del model.graph.output[1:]
    for opset in model.opset_import:  # a test has the opset in which its operator last changed
        opset.version = max(opset.version, 13)
    onnx.save(model, path)
    return path


def check(case, outputs, run):
    outputs = outputs[:1] if "layer_normalization" in case.name else outputs
    for got, want in zip(run(), outputs, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
        rtol, atol = (2e-3, 2e-3) if want.dtype == np.float16 else (case.rtol, 1e-5)
        np.testing.assert_allclose(got, want, rtol, atol, err_msg=case.name)


def computed(path, arrays):
    if not os.environ.get("TVM_OPS_NODE_KERNELS"):
        source = read_model(path)
        assert len(plans(source, [each.shape for each in arrays])) == len(source.program.steps)
        return interpret(source, *arrays)
    results = tvm_ops.load_model(path)(*arrays)
    return results if isinstance(results, tuple) else [results]


def folded(path):
    document = read_document(path)
    values = Importer(document).values
    return [values[output.name] for output in document.outputs]


def test_the_manual_lists_the_operators_that_are_read():
    page = (ROOT / "docs" / "models.md").read_text()
    table = page.partition("| Kind | Operators |")[2].partition("\n\n")[0]
    listed = ", ".join(row.split(" | ")[1] for row in table.splitlines()[2:])
    assert set(re.findall(r"\w+", listed)) == {*ON_TENSORS, *ON_KNOWN}


def refusal(case, opened):
    listed = REFUSED | (REFUSED_IF_OPEN if opened else {})
    return next((why for why, names in listed.items() if re.fullmatch(f"test_({names})", case.name)), None)


def over_cells_inside(case, x, averages):
    """That test has no padding, so its divisor is to be the product of each axis's taps that lie in x."""
    options = {each.name: each.ints for each in case.model.graph.node[0].attribute}
    rows = zip(options["kernel_shape"], options["strides"], options["dilations"], strict=True)
    for axis, (taps, stride, gap) in enumerate(rows, 2):
        cells = np.arange(averages.shape[axis])[:, None] * stride + np.arange(taps) * gap
        averages = averages * (taps / (cells < x.shape[axis]).sum(1)).reshape(-1, *[1] * (4 - axis))
    return averages.astype(np.float32)


@pytest.mark.parametrize("operator", sorted(ON_TENSORS.keys() - KNOWN_RESULTS - {"SequenceAt"}))
def test_operators_on_tensors(operator, tmp_path):
    """Each is right, with fixed and with open sizes, or else is refused at load for its listed reason."""
    ran = 0
    for (case, inputs, outputs), opened in itertools.product(cases()[operator], (False, True)):
        free = len(inputs) if operator in SEVERAL_TENSORS else 2 if operator == "MaxUnpool" else 1
        path = saved(case, inputs, free, tmp_path / f"{case.name}.onnx", opened)
        if case.name == COUNTS_PAST_THE_PADDING:
            outputs = [over_cells_inside(case, *inputs, *outputs)]
        if reason := refusal(case, opened):
            with pytest.raises(ValueError, match=reason):
                tvm_ops.load_model(path)
        elif not all(each.size for each in (*inputs[:free], *outputs)):
            # A declared size of zero is an open one, so only the call may tell.
            with pytest.raises(ValueError, match=r"against 0|0 against|cannot have shape|leaves nothing"):
                tvm_ops.load_model(path)(*inputs[:free])
        else:
            check(case, outputs, functools.partial(computed, path, inputs[:free]))
            ran += 1
    assert ran


@pytest.mark.parametrize("operator", sorted({*ON_KNOWN, *KNOWN_RESULTS, "Cast", "CastLike", "Reshape"}))
def test_operators_on_constants(operator, tmp_path):
    assert cases()[operator]
    for case, inputs, outputs in cases()[operator]:
        path = saved(case, inputs, 0, tmp_path / f"{case.name}.onnx")
        if re.fullmatch(f"test_({REFUSED[MEAN]})", case.name):
            with pytest.raises(ValueError, match=MEAN):
                folded(path)
        else:
            check(case, outputs, functools.partial(folded, path))
