"""Has the `onnx` package evaluate a node of constants that no reader takes.

Importing it takes most of a second, so everyday operators are not left to it.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ops.onnx.budget import Budget
from tvm_ops.onnx.errors import Unsupported, supported
from tvm_ops.onnx.nodes import OnnxNode
from tvm_ops.onnx.tensors import dtype_of

# It bounds nothing itself. These take time and memory about in step with their inputs and results, where
# a window, a loop or a transform can take any that an attribute asks for.
EVALUATED = {
    "Acos", "Acosh", "AffineGrid", "ArgMax", "ArgMin", "Asin", "Asinh", "Atan", "Atanh", "BitShift",
    "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "BlackmanWindow", "CenterCropPad", "Clip",
    "Compress", "Cos", "Cosh", "CumSum", "Det", "Erf", "Exp", "EyeLike", "HammingWindow", "HannWindow",
    "Hardmax", "IsInf", "IsNaN", "Log", "LogSoftmax", "LpNormalization", "MatMul", "Mean",
    "MeanVarianceNormalization", "NonZero", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp",
    "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Relu", "Round",
    "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softmax", "Tan", "Tanh", "ThresholdedRelu", "TopK", "Trilu",
    "Unique", "Xor",
}  # fmt: skip
_BYTES_PER_CELL, _BYTES_PER_NODE = 64, 1 << 16  # some loop over cells in Python, or sort them
_MOST_READ_CELLS = 64  # of an input whose values the results' shapes may depend on
_PRODUCTS_PER_CELL = 64


def evaluated(node: OnnxNode, inputs: Sequence[Any], opset: int, budget: Budget) -> list[np.ndarray]:
    """Its outputs. An input that is left out is None."""
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    arrays = {f"input{number}": each for number, each in enumerate(inputs) if each is not None}
    names = ["" if each is None else f"input{number}" for number, each in enumerate(inputs)]
    outputs = [f"output{number}" for number in range(len(node.outputs))]
    attributes = {name: supported(value) for name, value in node.attributes.items() if value != []}
    try:
        alone = helper.make_node(node.operator, names, outputs, **attributes)
        types = _result_types(alone, arrays, opset)
        budget.spend(_BYTES_PER_NODE + _BYTES_PER_CELL * _work(node.operator, list(arrays.values()), types))
        with warnings.catch_warnings(action="ignore"):
            graph = helper.make_graph(
                [alone], "node", [], list(map(helper.make_empty_tensor_value_info, outputs))
            )
            results: Any = ReferenceEvaluator(graph, opsets={"": opset}).run(None, arrays)
        return [np.asarray(each, dtype_of(kind.elem_type)) for each, kind in zip(results, types, strict=True)]
    except Unsupported:
        raise
    except Exception as error:  # it raises all kinds for a malformed node
        raise ValueError(f"{error!s:.300}") from None


def _result_types(node: Any, arrays: dict[str, np.ndarray], opset: int) -> list[Any]:
    """Also checks the node against its operator's schema."""
    from onnx import defs, helper, numpy_helper, shape_inference

    given = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in arrays.items()
    }
    data = {name: numpy_helper.from_array(x) for name, x in arrays.items() if x.size <= _MOST_READ_CELLS}
    found = shape_inference.infer_node_outputs(defs.get_schema(node.op_type, opset), node, given, data)
    return [found[name].tensor_type for name in node.output]


def _work(operator: str, arrays: list[np.ndarray], types: list[Any]) -> int:
    """In cells. An empty axis counts as one, since the other axes may still be walked."""

    def cells(shape: Any) -> int:
        return math.prod(max(abs(size), 1) for size in shape)

    read = sum(cells(each.shape) for each in arrays)
    if operator in (
        "Compress",
        "NonZero",
        "Unique",
    ):  # whose results' sizes follow the values, but are smaller
        return read
    if not all(
        each.HasField("shape") and all(d.HasField("dim_value") for d in each.shape.dim) for each in types
    ):
        raise Unsupported("a result whose size cannot be told beforehand")
    total = read + sum(cells(dim.dim_value for dim in each.shape.dim) for each in types)
    terms = arrays[0].shape[-1] if operator in ("Det", "MatMul") else 0
    return total * (1 + terms // _PRODUCTS_PER_CELL)
