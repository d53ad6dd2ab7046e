"""Operands of a product, which reads matrices where they lie."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tvm_ops.graph.network import CHANNELS_LAST
from tvm_ops.graph.products import MatrixProduct
from tvm_ops.graph.views import View, view_of
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.values import Extents, Tensor, Value, constant
from tvm_ops.problem.products import Attention, BatchedProduct, Placement
from tvm_ops.problem.sizes import MAX_EXTENT, Extent


class Placed(NamedTuple):
    value: int
    layout: str
    placement: Placement

    def transposed(self) -> "Placed":
        *others, rows, columns = self.placement
        return self._replace(placement=(*others, columns, rows))


def _views(builder: Builder, x: Value) -> Iterator[View | None]:
    """First the one that needs no copy."""
    if isinstance(x, Tensor):
        yield view_of(builder.graph.nodes, x.value).transposed(x.order).reshaped(x.shape)
        yield View.dense(*builder.dense(x), x.shape)
    else:
        array = constant(x, "a factor")
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]  # as before an Expand
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        yield View.dense(builder.stored(array, (array.size,)), "", array.shape)


def finest_batch(builder: Builder, x: Value, shape: Extents) -> list[Extent]:
    """The leading axes of that shape, split wherever x would otherwise need a copy."""
    view = next(_views(builder, x)) if isinstance(x, Tensor) else None
    return [run.cells for runs in view.broadcast(shape).axes[:-2] for run in runs] if view else []


def placed(builder: Builder, x: Value, shape: Extents, batch: Extents) -> Placed | None:
    """Matrices that are broadcast to `shape`, whose leading axes are then reshaped to `batch`.

    None if no strides can do that, which takes a reshape that joins a broadcast axis to another.
    """
    for view in filter(None, _views(builder, x)):
        view = view.broadcast(shape)
        leading: View | None = replace(view, axes=view.axes[:-2])
        leading = leading and leading.reshaped(batch)
        strides = leading and replace(view, axes=leading.axes + view.axes[-2:]).strides
        if strides and min(map(float, strides)) >= 0 and {0, 1} & {*strides[-2:]}:
            return Placed(view.value, view.layout, (view.start, *strides))
    return None


def product_of(
    builder: Builder, problem: BatchedProduct | Attention, operands: Sequence[Placed], volume: Extents
) -> int:
    """Its result is that volume with channels last."""
    for each, operand in zip(operands, problem.inputs, strict=True):
        if builder.dtype_of(each.value) != operand.dtype:
            raise Unsupported(f"a tensor of {builder.dtype_of(each.value)}")
    summed = problem.depth if isinstance(problem, BatchedProduct) else problem.keys
    builder.require(summed, MAX_EXTENT, "an axis would be too long")  # the result's own checks miss it
    layouts = tuple(each.layout for each in operands)
    operator = MatrixProduct(problem, layouts, volume, CHANNELS_LAST)
    return builder.add(operator, *(each.value for each in operands), dtype="float32")
