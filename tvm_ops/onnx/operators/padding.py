"""Pad."""

from typing import Literal

from tvm_ops.graph.movement import Padding
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import Tensor, Value, axes_of, extents, integers, scalar
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, larger, smaller

Ends = dict[int, tuple[Extent, Extent]]  # before and after, by axis


def padded(builder: Builder, x: Value, ends: Ends, mode: str = "constant", value: float = 0.0) -> Value:
    if all(pair == (0, 0) for pair in ends.values()):
        return x
    for amount in (amount for pair in ends.values() for amount in pair):
        builder.require(-MAX_EXTENT, amount, "a padding is too far below zero")
        builder.require(amount, MAX_EXTENT, "a padding is too long")
    if mode in ("reflect", "wrap"):  # these repeat only what a crop leaves
        crops = {axis: (smaller(before, 0), smaller(after, 0)) for axis, (before, after) in ends.items()}
        x = padded(builder, x, crops)
        ends = {axis: (larger(before, 0), larger(after, 0)) for axis, (before, after) in ends.items()}
    shape = tuple(size + sum(ends.get(axis, ())) for axis, size in enumerate(x.shape))
    frame = builder.frame(x, shape)
    on_volume = {frame[axis]: pair for axis, pair in ends.items()}
    spatial = all(on_volume.get(axis, (0, 0)) == (0, 0) for axis in (0, 1))
    before, after = zip(*(on_volume.get(axis, (0, 0)) for axis in range(2 * spatial, 5)), strict=True)
    return Tensor.framed(
        builder.add(Padding(before, after, mode, value), builder.volume(x, frame)), shape, frame
    )


@reads("Pad")
def _pad(
    builder: Builder, x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None,
    *, mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Value:  # fmt: skip
    amounts = extents(pads, "a padding")
    along = range(x.ndim) if axes is None else axes_of(integers(axes, "a list of axes"), x.ndim)
    if len(amounts) != 2 * len(along):
        raise ValueError(f"pads must hold {2 * len(along)} numbers, not {len(amounts)}")
    ends = {axis: (amounts[place], amounts[place + len(along)]) for place, axis in enumerate(along)}
    fill = (
        0.0 if constant_value is None or mode != "constant" else scalar(constant_value, "a value to pad with")
    )
    return padded(builder, x, ends, mode, fill)
