"""The types that a file gives its tensors. Kernels hold bool and float16 as float32, so only casts ask."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tvm_ops.onnx.nodes import OnnxNode
from tvm_ops.onnx.tensors import dtype_of
from tvm_ops.onnx.values import Value
from tvm_ops.problem.base import INTEGERS

_FIXED = {
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"), "bool"),
    **dict.fromkeys(("ArgMax", "ArgMin", "Shape", "Size"), "int64"),
}
_TYPED_AS = {
    "CastLike": 1,
    "DequantizeLinear": 1,
    "OneHot": 2,
    "RMSNormalization": 1,
    "Where": 1,
}  # which input
_GIVE_INTEGERS = {
    "ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "MaxPool", "QLinearConv", "QLinearMatMul",
    "QuantizeLinear",
}  # fmt: skip
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "GroupNormalization", "InstanceNormalization"}
_BETWEEN_LAYERS = {
    "Add", "AveragePool", "BatchNormalization", "Concat", "Elu", "Gelu", "Identity", "LeakyRelu", "MaxPool",
    "Mul", "Pad", "PRelu", "Relu", "Reshape", "Resize", "Sigmoid", "Swish", "Transpose",
}  # fmt: skip


def result_type(node: OnnxNode, given: Sequence[str], result: Value, held: str) -> str:
    """Of a node other than If, from the types of its inputs and the one that kernels hold its result in."""
    if node.operator in _GIVE_INTEGERS and held in INTEGERS:
        return held
    if node.operator == "DequantizeLinear" and node.attributes.get("output_dtype"):
        return dtype_of(node.attributes["output_dtype"])
    if node.operator == "Cast":
        return dtype_of(node.attributes["to"])
    if node.operator == "EyeLike" and node.attributes.get("dtype"):
        return dtype_of(node.attributes["dtype"])
    if node.operator == "ConstantOfShape":
        return str(node.attributes.get("value", np.float32()).dtype.name)
    if node.operator == "Constant" and isinstance(result, np.ndarray):
        return result.dtype.name
    return _FIXED.get(node.operator) or given[_TYPED_AS.get(node.operator, 0)]


def feeding_layers(
    nodes: Sequence[OnnxNode], readers: Mapping[str, list[OnnxNode]], leaving: Collection[str]
) -> set[str]:
    """The results that reach nothing but convolutions, products and normalisations.

    Like ONNX Runtime, we run those in float32 and do not round what they read to float16. Mixed precision
    casts between all of its layers, and that would part each from the next.
    """
    found: set[str] = set()

    def leads_to_layers(node: OnnxNode) -> bool:
        return node.operator in _LAYERS or (node.operator in _BETWEEN_LAYERS and found >= {*node.outputs})

    for node in reversed(nodes):
        for name in node.outputs:
            # A cast that only leaves is rounded as it is stored.
            stored = node.operator in ("Cast", "CastLike") and not readers.get(name)
            if (stored or name not in leaving) and all(map(leads_to_layers, readers.get(name, ()))):
                found.add(name)
    return found
