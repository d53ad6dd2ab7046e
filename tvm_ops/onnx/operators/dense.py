"""Products of matrices: by a constant as pointwise convolutions, and otherwise as batched products."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.attention import attended
from tvm_ops.onnx.operators.broadcasting import broadcast, stretched
from tvm_ops.onnx.operators.reshaping import reshaped, transposed
from tvm_ops.onnx.operators.scores import before_swap, scores_behind, spans
from tvm_ops.onnx.placements import placed, product_of
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import (
    CHANNELS,
    Extents,
    Origin,
    Tensor,
    Value,
    constant,
    spliced,
    volume_shape,
)
from tvm_ops.problem.products import BatchedProduct
from tvm_ops.problem.sizes import is_open


def mixed_channels(builder: Builder, x: Value, axis: int, matrix: np.ndarray, layout: str) -> Tensor:
    """Along that axis of x. The matrix's own axes are the first two letters of `layout`."""
    filters, channels = (matrix.shape[layout.index(letter)] for letter in "OI")
    builder.require(x.shape[axis], channels, "the sizes of the two factors differ", equal=True)
    if isinstance(x, Tensor):  # an open size that is flattened for a dense layer is now known
        x = reshaped(x, spliced(x.shape, axis, channels))
    weight = builder.stored(matrix, (filters, channels, 1, 1, 1), layout)
    y = builder.applied(Convolution(), builder.along_channels(x, axis), weight, None)
    return replace(y, shape=spliced(x.shape, axis, filters))


def product(builder: Builder, a: Value, b: Value) -> Tensor:
    """Of two batches of matrices."""
    leading = broadcast(builder, [a.shape[:-2], b.shape[:-2]], at_run_time=True)
    a, b = (stretched(builder, x, (*leading, *x.shape[-2:])) for x in (a, b))
    builder.require(a.shape[-1], b.shape[-2], "the sizes of the two factors differ", equal=True)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    shape = (*leading, rows, columns)
    if not isinstance(b, Tensor) and b.size == depth * columns:
        matrix = constant(b, "a second factor")
        matrix = matrix if matrix.ndim == 2 else matrix.reshape(b.shape[-2:])
        y = replace(mixed_channels(builder, a, a.ndim - 1, matrix, "IODHW"), shape=shape)
    else:
        y = _as_attention(builder, a, b, leading) or _batched_product(builder, a, b, shape)
    builder.origins.setdefault(y, Origin("MatMul", (a, b)))  # even if an Einsum asked for it
    return y


def _swapped(builder: Builder, x: Value) -> Any:
    return transposed(builder, x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _as_attention(builder: Builder, a: Value, b: Value, leading: Extents) -> Tensor | None:
    """Weights times values. With channels first, it is the values that are multiplied by the weights."""
    weights, scores = a, scores_behind(builder, a)
    if is_turned := not scores:
        scores = scores_behind(builder, weights := before_swap(builder, b))
    if not scores or not spans(weights.shape[:-2], leading):
        return None
    y = attended(builder, scores, _swapped(builder, a) if is_turned else b, (*leading, *weights.shape[-2:]))
    return _swapped(builder, y) if y and is_turned else y


def _batched_product(builder: Builder, a: Value, b: Value, shape: Extents) -> Tensor:
    *leading, rows, columns = shape
    batch = tuple(size for size in leading if size != 1) or (1,)
    factors: list[Any] = [placed(builder, x, (*leading, *x.shape[-2:]), batch) for x in (a, b)]
    problem = BatchedProduct(batch, rows, columns, a.shape[-1], *(each.placement for each in factors))
    inner = ((2, 3, 4) if is_open(columns) else (2, 3, 4, CHANNELS))[1 - len(shape) :]
    own, axis_map = (math.prod(shape[: -len(inner)]), *shape[-len(inner) :]), (0, *inner)
    return Tensor.on_axes(product_of(builder, problem, factors, volume_shape(own, axis_map)), shape, axis_map)


@reads("MatMul")
def matmul(builder: Builder, a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim:
        raise ValueError("each factor must have an axis")
    y = product(
        builder,
        a if a.ndim > 1 else reshaped(a, (1, *a.shape)),
        b if b.ndim > 1 else reshaped(b, (*b.shape, 1)),
    )
    return reshaped(y, (*y.shape[:-2], *y.shape[-2:-1] * (a.ndim > 1), *y.shape[-1:] * (b.ndim > 1)))


@reads("Gemm")
def _gemm(
    builder: Builder, a: Value, b: Value, c: Value | None = None, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    last = a.ndim - 1
    if last < 0 or b.ndim != 2 or (c is not None and c.ndim > a.ndim):
        raise ValueError("B must be a matrix, and A must have at least one axis and as many as C")
    a = transposed(builder, a, perm=[*range(last - 1), last, last - 1]) if transA and last else a
    if isinstance(b, Tensor):
        y = matmul(builder, a, transposed(builder, b) if transB else b)
    else:
        y = mixed_channels(builder, a, last, constant(b, "a factor"), "OIDHW" if transB else "IODHW")
    y = combined("Mul", builder, y, np.array(alpha, np.float32))
    if c is None or not beta:
        return y
    return combined("Add", builder, y, combined("Mul", builder, c, np.array(beta, np.float32)))
