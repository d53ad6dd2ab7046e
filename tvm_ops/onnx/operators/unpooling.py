"""MaxUnpool."""

import numpy as np

from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.operators.indexing import scattered
from tvm_ops.onnx.operators.joining import expanded
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Value, extents


@reads("MaxUnpool")
def _max_unpool(
    builder: Builder, x: Value, indices: Value, output_shape: Value | None = None, *, kernel_shape: list[int],
    pads: list[int] | None = None, strides: list[int] | None = None,
) -> Value:  # fmt: skip
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    if [x.ndim - 2, len(strides), len(pads) / 2] != [rank] * 3:
        raise ValueError(f"its kernel, strides and pads must be for {x.ndim - 2} spatial axes")
    rows = zip(x.shape[2:], strides, kernel_shape, pads[:rank], pads[rank:], strict=True)
    size = [(cells - 1) * step + taps - before - after for cells, step, taps, before, after in rows]
    shape = (*x.shape[:2], *size) if output_shape is None else extents(output_shape, "a shape")
    if len(shape) != x.ndim or indices.ndim != x.ndim or builder.dtype_of(indices) != "int64":
        raise ValueError(f"its indices must be int64, and they and its result must have {x.ndim} axes")
    for axis, extent in enumerate(shape):
        builder.agreed([x.shape[axis], indices.shape[axis]], axis)
        builder.require(1, extent, "an axis would be empty")
    zeros = expanded(builder, builder.tensor(np.zeros((), builder.dtype_of(x))), tuple(shape))
    return scattered(builder, zeros, x.ndim, builder.tensor(indices), x, "none")
