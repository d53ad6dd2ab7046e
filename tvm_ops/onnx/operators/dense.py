"""Products with a constant matrix, as pointwise convolutions."""

from dataclasses import replace

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.reshaping import transposed
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, constant


def mixed_channels(builder: Builder, x: Value, axis: int, matrix: np.ndarray, layout: str) -> Tensor:
    """Along that axis of x. The matrix's own axes are the first two letters of `layout`."""
    filters, channels = (matrix.shape[layout.index(letter)] for letter in "OI")
    builder.require(x.shape[axis], channels, "the sizes of the two factors differ", equal=True)
    if isinstance(x, Tensor):  # an open size that is flattened for a dense layer is now known
        x = Tensor(x.value, (*x.shape[:axis], channels, *x.shape[axis + 1 :]), x.order)
    weight = builder.stored(matrix, (filters, channels, 1, 1, 1), layout)
    x = builder.along_channels(x, axis)
    value = builder.add(Convolution(), x.value, weight, None)
    return Tensor(value, (*x.shape[:axis], filters, *x.shape[axis + 1 :]), x.order)


@reads("MatMul")
def _matmul(builder: Builder, a: Value, b: Value) -> Tensor:
    matrix = constant(b, "a second factor")
    if matrix.ndim not in (1, 2) or not a.ndim:
        raise Unsupported("a second factor that is not a matrix")
    y = mixed_channels(builder, a, a.ndim - 1, matrix if matrix.ndim == 2 else matrix[:, None], "IODHW")
    return y if matrix.ndim == 2 else replace(y, shape=y.shape[:-1])


@reads("Gemm")
def _gemm(
    builder: Builder, a: Value, b: Value, c: Value | None = None, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    last = a.ndim - 1
    if last < 0 or b.ndim != 2 or (c is not None and c.ndim > a.ndim):
        raise ValueError("B must be a matrix, and A must have at least one axis and as many as C")
    a = transposed(builder, a, perm=[*range(last - 1), last, last - 1]) if transA and last else a
    y: Value = mixed_channels(
        builder, a, last, constant(b, "a second factor"), "OIDHW" if transB else "IODHW"
    )
    y = combined("Mul", builder, y, np.array(alpha, np.float32))
    if c is None or not beta:
        return y
    return combined("Add", builder, y, combined("Mul", builder, c, np.array(beta, np.float32)))
