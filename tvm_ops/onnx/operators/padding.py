"""Pad."""

import math
from typing import Any, Literal

import numpy as np

from tvm_ops.graph.movement import Padding
from tvm_ops.onnx.building import Builder, fits_volume
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import settled
from tvm_ops.onnx.registry import folds, reads
from tvm_ops.onnx.values import Tensor, Value, axes_of, extents, scalar, spliced
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, assumed, is_open, larger, smaller

Ends = dict[int, tuple[Extent, Extent]]  # before and after, by axis
_REPEATING = ("reflect", "wrap")  # these repeat only what a crop leaves


def _in_one_term(builder: Builder, size: Extent) -> Extent:
    """Padding to a multiple gives a long sum, which each later product of sizes would multiply out."""
    if not is_open(size) or len(size.terms) <= 2:
        return size
    builder.require(1, size, "an axis would be empty")
    builder.require(size, MAX_EXTENT, "an axis would be too long")
    step = math.gcd(*size.terms.values())
    return step * assumed(size // step, size / step, 1, MAX_EXTENT)


def padded(builder: Builder, x: Value, ends: Ends, mode: str = "constant", value: float = 0.0) -> Value:
    if all(pair == (0, 0) for pair in ends.values()):
        return x
    if not isinstance(x, Tensor) and not any(is_open(amount) for pair in ends.values() for amount in pair):
        return _padded_known(builder, x, ends, mode, value)
    for amount in (amount for pair in ends.values() for amount in pair):
        builder.require(-MAX_EXTENT, amount, "a padding is too far below zero")
        builder.require(amount, MAX_EXTENT, "a padding is too long")
    if mode in _REPEATING:
        crops = {axis: (smaller(before, 0), smaller(after, 0)) for axis, (before, after) in ends.items()}
        x = padded(builder, x, crops)
        ends = {axis: (larger(before, 0), larger(after, 0)) for axis, (before, after) in ends.items()}
    shape = tuple(_in_one_term(builder, size + sum(ends.get(axis, ()))) for axis, size in enumerate(x.shape))
    ends = {axis: (before, shape[axis] - x.shape[axis] - before) for axis, (before, _) in ends.items()}
    if not fits_volume(shape):  # an axis at a time, between the others
        for axis in (axis for axis, pair in ends.items() if pair != (0, 0)):
            rows = reshaped(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))
            x = reshaped(
                padded(builder, rows, {1: ends[axis]}, mode, value), spliced(x.shape, axis, shape[axis])
            )
        return x
    axis_map = builder.axis_map(x, shape)
    on_volume = {axis_map[axis]: pair for axis, pair in ends.items()}
    spatial = all(on_volume.get(axis, (0, 0)) == (0, 0) for axis in (0, 1))
    before, after = zip(*(on_volume.get(axis, (0, 0)) for axis in range(2 * spatial, 5)), strict=True)
    return builder.applied_in(axis_map, Padding(before, after, mode, value), x)


def _padded_known(builder: Builder, x: np.ndarray, ends: Ends, mode: Any, value: float) -> np.ndarray:
    """Keras converters pad lists of sizes."""
    pairs = [ends.get(axis, (0, 0)) for axis in range(x.ndim)]
    crop = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in pairs)
    if mode in _REPEATING:
        x, crop = x[crop], ()
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    builder.spend(x.itemsize * math.prod(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)))
    fill = np.array(value if x.dtype.kind == "f" else int(value), x.dtype)
    return settled(np.pad(x, pairs, mode, **({"constant_values": fill} if mode == "constant" else {}))[crop])


@folds("Pad")
@reads("Pad")
def _pad(
    builder: Builder, x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None,
    *, mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Value:  # fmt: skip
    amounts = extents(pads, "a padding")
    along = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    if len(amounts) != 2 * len(along):
        raise ValueError(f"pads must hold {2 * len(along)} numbers, not {len(amounts)}")
    ends = {axis: (amounts[place], amounts[place + len(along)]) for place, axis in enumerate(along)}
    fill = (
        0.0 if constant_value is None or mode != "constant" else scalar(constant_value, "a value to pad with")
    )
    return padded(builder, x, ends, mode, fill)
