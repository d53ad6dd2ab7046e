"""The onnx package's own node tests, for every operator that is claimed.

A test's first input is the model's input, as are later ones for operators that compute on several tensors.
The rest become initializers. Each step runs by its problem's reference, or with TVM_OPS_NODE_KERNELS=1 by
its kernel, which takes minutes to compile. Operators on sizes and constants have every input constant.
"""

import contextlib
import functools
import importlib
import os
import pkgutil
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx_models import interpreted

import tvm_ops
from tvm_ops.onnx.document import read_document
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.reading import Reading
from tvm_ops.onnx.registry import ON_KNOWN, ON_TENSORS

SEVERAL_TENSORS = {
    "Add",
    "Concat",
    "Div",
    "Einsum",
    "MatMul",
    "Max",
    "Mean",
    "Min",
    "Mul",
    "Pow",
    "Sub",
    "Sum",
}
SEVERAL_TENSORS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Where"}
KNOWN_RESULTS = {"ConstantOfShape", "Shape", "Size"}
COMPUTED = {"float32", "float16", "bool"}
NUMBERS = {*COMPUTED, "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
# Tests of what docs/models.md says is refused.
REFUSED = "|".join([
    "training", "dropout_default_mask", "maxpool_with_argmax",
    "resize_.*(cubic|antialias|tf_crop)", "cast(like)?_FLOAT(16)?_to_DOUBLE",
    "einsum_(?!batch_matmul|inner_prod)",
])  # fmt: skip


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
            if case.model.graph.node[0].op_type in ("Einsum", "Equal", "Pad") and inputs[0].dtype in (
                "i4",
                "i8",
                "f8",
            ):
                inputs, outputs = in_floats(case.model, inputs, outputs)
            if all(each is not None and each.dtype.name in NUMBERS for each in (*inputs, *outputs)):
                found.setdefault(case.model.graph.node[0].op_type, []).append((case, inputs, outputs))
    return found


def in_floats(model, inputs, outputs):
    """Equal, and most modes of Pad, are tested on integers alone, and Einsum on float64."""
    operator = model.graph.node[0].op_type
    data = (0,) if operator == "Pad" else range(len(inputs))
    for declared in [
        *(model.graph.input[number] for number in data),
        *model.graph.output[operator == "Equal" :],
    ]:
        declared.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    inputs = [each.astype("f") if number in data else each for number, each in enumerate(inputs)]
    return inputs, [each if each.dtype == bool else each.astype("f") for each in outputs]


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def saved(case, inputs, free, path, opened=False):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for declared in model.graph.input[: free * opened]:
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            if axis != 1 and dim.dim_value > 1:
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
        return interpreted(path, *arrays)
    results = tvm_ops.load_model(path)(*arrays)
    return results if isinstance(results, tuple) else [results]


def folded(path):
    document = read_document(path)
    values = Reading(document).values
    return [values[output.name] for output in document.outputs]


def test_the_manual_lists_the_operators_that_are_read():
    page = (Path(__file__).parents[1] / "docs" / "models.md").read_text()
    table = page.partition("| Kind | Operators |")[2].partition("\n\n")[0]
    listed = ", ".join(row.split(" | ")[1] for row in table.splitlines()[2:])
    assert set(re.findall(r"\w+", listed)) == {*ON_TENSORS, *ON_KNOWN}


@pytest.mark.parametrize("operator", sorted(ON_TENSORS.keys() - KNOWN_RESULTS))
def test_operators_on_tensors(operator, tmp_path):
    """Those of float32, float16 and bool, with no empty axis. With open sizes, each is right or refused."""
    ran = 0
    for case, inputs, outputs in cases()[operator]:
        free = len(inputs) if operator in SEVERAL_TENSORS else 1
        if not all(each.dtype.name in COMPUTED and each.size for each in inputs[:free]) or not all(
            each.size for each in outputs
        ):
            continue
        path = saved(case, inputs, free, tmp_path / f"{case.name}.onnx")
        if re.search(REFUSED, case.name):
            with pytest.raises(ValueError, match="not supported"):
                tvm_ops.load_model(path)
        else:
            check(case, outputs, functools.partial(computed, path, inputs[:free]))
            ran += 1
            with contextlib.suppress(Unsupported):
                Reading(read_document(saved(case, inputs, free, path, opened=True)))
                check(case, outputs, functools.partial(computed, path, inputs[:free]))
    assert ran


@pytest.mark.parametrize("operator", sorted({*ON_KNOWN, *KNOWN_RESULTS, "Cast", "CastLike", "Reshape"}))
def test_operators_on_constants(operator, tmp_path):
    assert cases()[operator]
    for case, inputs, outputs in cases()[operator]:
        path = saved(case, inputs, 0, tmp_path / f"{case.name}.onnx")
        check(case, outputs, functools.partial(folded, path))
