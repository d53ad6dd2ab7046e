"""Concatenation."""

import numpy as np

from tvm_ops.graph.movement import Concatenation
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.operators.size_arithmetic import settled
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.values import CHANNELS, Tensor, Value, axis_of, channels_at, volume_shape
from tvm_ops.problem.sizes import is_open


@folds("Concat")
def _concat_known(builder: Builder, *parts: np.ndarray, axis: int) -> np.ndarray:
    builder.spend(sum(part.nbytes for part in parts))
    return settled(np.concatenate(parts, axis))


@reads("Concat")
def _concat(builder: Builder, *given: Value, axis: int) -> Value:
    rank = given[0].ndim
    if any(part.ndim != rank for part in given):
        raise ValueError(f"its inputs have {', '.join(str(part.ndim) for part in given):.80} axes")
    axis = axis_of(axis, rank)
    parts = [part for part in given if part.shape[axis] != 0]
    columns = zip(*(part.shape for part in parts), strict=True)
    shape = [
        sum(sizes) if each == axis else builder.agreed(sizes, each) for each, sizes in enumerate(columns)
    ]
    if len(parts) == 1:
        return parts[0]
    if is_open(shape[axis]):
        raise Unsupported("an open axis")
    frame = builder.frame(next(part for part in parts if isinstance(part, Tensor)), tuple(shape))
    frame = frame if frame[axis] == CHANNELS else channels_at(axis, rank)
    shapes = [volume_shape((*shape[:axis], part.shape[axis], *shape[axis + 1 :]), frame) for part in parts]
    value = builder.add(Concatenation(), *(builder.volume(part, frame) for part in parts), shapes=shapes)
    return Tensor.framed(value, tuple(shape), frame)
