"""Products of matrices, as pointwise convolutions."""

import math
import re
import string
from dataclasses import replace

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.arithmetic import combined
from tvm_ops.onnx.operators.formulas import broadcast
from tvm_ops.onnx.operators.reshaping import reshaped, transposed
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import CHANNELS, Tensor, Value, constant, spliced
from tvm_ops.problem.sizes import Extent, is_open

_ROWS = (4, CHANNELS)  # a matrix's rows lie along W


def mixed_channels(builder: Builder, x: Value, axis: int, matrix: np.ndarray, layout: str) -> Tensor:
    """Along that axis of x. The matrix's own axes are the first two letters of `layout`."""
    filters, channels = (matrix.shape[layout.index(letter)] for letter in "OI")
    builder.require(x.shape[axis], channels, "the sizes of the two factors differ", equal=True)
    if isinstance(x, Tensor):  # an open size that is flattened for a dense layer is now known
        x = reshaped(x, spliced(x.shape, axis, channels))
    weight = builder.stored(matrix, (filters, channels, 1, 1, 1), layout)
    y = builder.applied(Convolution(), builder.along_channels(x, axis), weight, None)
    return replace(y, shape=spliced(x.shape, axis, filters))


def _contracted(builder: Builder, a: Value, first: str, b: Value, second: str, result: str) -> Value:
    """As einsum("first,second->result"). b is the weight, with a group for each cell of the shared axes."""
    sizes = dict(zip(first, a.shape, strict=True))
    for letter, size in zip(second, b.shape, strict=True):
        builder.require(sizes.get(letter, size), size, "the sizes of the two factors differ", equal=True)
        sizes[letter] = size
    if any(map(is_open, b.shape)):
        raise Unsupported("a second factor of open size")
    shared, rows, columns = (
        "".join(letter for letter in result if (letter in first, letter in second) == place)
        for place in ((True, True), (True, False), (False, True))
    )
    summed = "".join(letter for letter in first if letter not in result)

    def count(letters: str) -> Extent:
        return math.prod(sizes[letter] for letter in letters)

    def matrix(x: Value, own: str, outer: str, inner: str) -> Value:
        ordered = transposed(builder, x, perm=list(map(own.index, outer + inner)))
        return reshaped(ordered, (count(outer), count(inner)))

    x, taps = matrix(a, first, rows, shared + summed), matrix(b, second, shared + columns, summed)
    if isinstance(taps, Tensor):
        weight = builder.volume(taps, (0, CHANNELS))
    else:
        weight = builder.stored(constant(taps, "a second factor"), (*taps.shape, 1, 1, 1), "OIDHW")
    value = builder.add(Convolution(groups=count(shared)), builder.volume(x, _ROWS), weight, None)
    y = Tensor.on_axes(value, tuple(sizes[letter] for letter in rows + shared + columns), _ROWS)
    return transposed(builder, y, perm=list(map((rows + shared + columns).index, result)))


@reads("MatMul")
def _matmul(builder: Builder, a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim:
        raise ValueError("each factor must have an axis")
    if not isinstance(b, Tensor) and b.ndim == 2:
        return mixed_channels(builder, a, a.ndim - 1, constant(b, "a second factor"), "IODHW")
    shape = broadcast(builder, [a.shape[:-2], b.shape[:-2]])
    batch = string.ascii_uppercase[: len(shape)]

    def lettered(x: Value, last: str) -> tuple[Value, str]:
        """Without the axes on which it broadcasts."""
        leading = [
            (letter, size) for letter, size in zip(batch[::-1], x.shape[-3::-1], strict=False) if size != 1
        ]
        kept = dict(reversed(leading))
        return reshaped(x, (*kept.values(), *x.shape[-2:])), "".join(kept) + (last if x.ndim > 1 else "k")

    result = "".join(letter for letter, size in zip(batch, shape, strict=True) if size != 1)
    last = "m" * (a.ndim > 1) + "n" * (b.ndim > 1)
    y = _contracted(builder, *lettered(a, "mk"), *lettered(b, "kn"), result + last)
    return reshaped(y, (*shape, *y.shape[len(result) :]))


@reads("Einsum")
def _einsum(builder: Builder, *factors: Value, equation: str) -> Value:
    found = re.fullmatch(r"([A-Za-z]*),([A-Za-z]*)(?:->([A-Za-z]*))?", equation.replace(" ", ""))
    if not found or len(factors) != 2:
        raise Unsupported("an ellipsis, or other than two factors")
    first, second, result = found.groups()
    alone = set(first) ^ set(second)
    result = "".join(sorted(alone)) if result is None else result
    if [len(first), len(second)] != [each.ndim for each in factors] or not {*result} <= {*first, *second}:
        raise ValueError(f"equation {equation!a:.60} does not fit its inputs")
    if any(len(set(each)) < len(each) for each in (first, second, result)) or not alone <= set(result):
        raise Unsupported("a diagonal, or a sum over one factor")
    return _contracted(builder, factors[0], first, factors[1], second, result)


@reads("Gemm")
def _gemm(
    builder: Builder, a: Value, b: Value, c: Value | None = None, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    last = a.ndim - 1
    if last < 0 or b.ndim != 2 or (c is not None and c.ndim > a.ndim):
        raise ValueError("B must be a matrix, and A must have at least one axis and as many as C")
    a = transposed(builder, a, perm=[*range(last - 1), last, last - 1]) if transA and last else a
    product = mixed_channels(builder, a, last, constant(b, "a second factor"), "OIDHW" if transB else "IODHW")
    y = combined("Mul", builder, product, np.array(alpha, np.float32))
    if c is None or not beta:
        return y
    return combined("Add", builder, y, combined("Mul", builder, c, np.array(beta, np.float32)))
