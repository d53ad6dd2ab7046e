"""Operators that pick cells."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.rearrangement import Loop
from tvm_ops.graph.sequences import Progression
from tvm_ops.onnx.building import Builder, identity_loops
from tvm_ops.onnx.operators.reshaping import reshaped
from tvm_ops.onnx.operators.size_arithmetic import is_less, settled
from tvm_ops.onnx.registry import reads
from tvm_ops.onnx.values import (
    CHANNELS,
    Integers,
    Slice,
    Tensor,
    Value,
    axes_of,
    axis_of,
    extents,
    integers,
    spliced,
)
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, ceil_div, is_open, larger, smaller, surely


def _cropped_deconvolution(builder: Builder, x: Tensor, slices: Mapping[int, Slice]) -> Tensor | None:
    """Keras converters crop a deconvolution's result to "same", where it could drop those cells itself."""
    node, axis_map = builder.sole_producer(x, Convolution), builder.own_axis_map(x)
    if not node or not node.operator.transposed or axis_map is None:
        return None
    before, after = list(node.operator.before), list(node.operator.after)
    for axis, (start, step, count) in slices.items():
        rest = x.shape[axis] - start - count
        if axis_map[axis] <= CHANNELS or step != 1 or is_open(start) or is_open(rest):
            return None
        before[axis_map[axis] - 2] += start
        after[axis_map[axis] - 2] += rest
    operator = replace(node.operator, before=tuple(before), after=tuple(after))
    return builder.result(builder.rebuild(x.value, *node.inputs, operator=operator), axis_map)


def _shorter_range(builder: Builder, x: Tensor, slices: Mapping[int, Slice]) -> Tensor | None:
    """It stays a range, so that indexing by it is seen to be slicing."""
    made = builder.graph.nodes[x.value].operator
    if not isinstance(made, Progression) or x.ndim != 1 or not slices:
        return None
    start, step, count = slices[0]
    operator = Progression(count, made.start + start * made.step, made.step * (1 if count == 1 else step))
    return builder.result(builder.add(operator, dtype="int64"), (4,))


def _cropped(builder: Builder, x: Tensor, slices: Mapping[int, Slice]) -> Tensor:
    """PyTorch crops one axis in each node. They become one copy."""
    whole, cuts = x, dict(slices)
    while whole in builder.crops and not cuts.keys() & builder.crops[whole][1].keys():
        whole, earlier = builder.crops[whole]
        cuts |= earlier
    loops = identity_loops(whole.shape)
    for axis, (_, step, count) in cuts.items():
        loops[axis] = (Loop(axis, 1 if count == 1 else step, count),)
    y = builder.strided_copy(whole, loops, tuple(cuts.get(axis, (0,))[0] for axis in range(x.ndim)))
    if y is not whole and slices:
        builder.crops[y] = (x, slices)
    return y


def sliced(builder: Builder, x: Any, slices: Mapping[int, Slice]) -> Value:
    """Along the axes that `slices` names."""
    if isinstance(x, Tensor) or any(is_open(part) for each in slices.values() for part in each):
        x = builder.tensor(x)
        return (
            _shorter_range(builder, x, slices)
            or _cropped_deconvolution(builder, x, slices)
            or _cropped(builder, x, slices)
        )
    for axis, (start, step, count) in slices.items():
        x = x.swapaxes(0, axis)[start::step][: max(count, 0)].swapaxes(0, axis)
    return settled(x)


def _clamped(builder: Builder, index: Extent, size: Extent, least: int, most: Extent) -> Extent:
    return smaller(larger(index + is_less(builder, index, 0) * size, least), most)


def _takes_one_cell(first: Extent, last: Extent, size: Extent) -> bool:
    """At most, going forwards. Clamping hides that from its count, which would then not broadcast."""
    return first in (-1, size - 1, last - 1) or last == 1


@reads("Slice")
def _slice(
    builder: Builder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = extents(starts, "a start"), extents(ends, "an end")
    along = axes_of(list(range(len(firsts))) if axes is None else axes, x.ndim)
    strides = [1] * len(firsts) if steps is None else integers(steps, "a step")
    if not len(firsts) == len(lasts) == len(along) == len(strides) or 0 in strides:
        raise ValueError("starts, ends, axes and steps must be equally long, and no step may be 0")
    slices = {}
    for axis, first, last, step in zip(along, firsts, lasts, strides, strict=True):
        size, back = x.shape[axis], int(step < 0)
        start = _clamped(builder, first, size, 0, size - back)
        end = _clamped(builder, last, size, -back, size - back)
        step = max(-MAX_EXTENT, min(step, MAX_EXTENT))
        count = ceil_div(start - end if back else end - start, abs(step))
        if is_open(count) and step > 0 and _takes_one_cell(first, last, size) and not surely(count, 0):
            builder.require(1, count, "an axis would be empty")
            count = 1
        slices[axis] = (start, step, count)
    if isinstance(x, Tensor) and any(surely(count, 0) for _, _, count in slices.values()):
        # A roll by nothing joins such a slice to the whole. The reader lets no kernel have it.
        return reshaped(
            x, [larger(slices[axis][2], 0) if axis in slices else n for axis, n in enumerate(x.shape)]
        )
    return sliced(builder, x, slices)


@reads("SequenceAt")
def _part(
    builder: Builder, x: Value, position: Value, split: Value | None = None, *,
    axis: int = 0, keepdims: int = 1,
) -> Value:  # fmt: skip
    """Of a SplitToSequence, whose inputs and attributes the document has given it."""
    axis, (at,) = axis_of(axis, x.ndim), integers(position, "a position")
    size, lengths = x.shape[axis], [1] if split is None else extents(split, "a split")
    if split is not None and split.ndim:
        at = axis_of(at, len(lengths))
        builder.require(sum(lengths), size, "the parts do not add up to the axis", equal=True)
        start, count = sum(lengths[:at]), lengths[at]
    else:
        builder.require(1, lengths[0], "a part would be empty")
        start = (at + (at < 0) * ceil_div(size, lengths[0])) * lengths[0]
        count = smaller(lengths[0], size - start)
    for least, most in ((0, start), (1, count), (start + count, size)):
        builder.require(least, most, "there is no such part")
    y = sliced(builder, x, {axis: (start, 1, count)})
    return reshaped(y, spliced(x.shape, axis)) if split is None and not keepdims else y


@reads("Split")
def _split(
    builder: Builder, x: Value, split: Integers = None, *, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    axis, count = axis_of(axis, x.ndim), builder.results
    whole, share = x.shape[axis], ceil_div(x.shape[axis], count)
    even = [share] * (count - 1) + [whole - share * (count - 1)]
    lengths = even if split is None else extents(split, "a split")
    if len(lengths) != count or num_outputs not in (None, count):
        raise ValueError(f"it has {count} outputs, but splits into {num_outputs or len(lengths)}")
    builder.require(sum(lengths), whole, "the parts do not add up to the axis", equal=True)
    for length in lengths:
        builder.require(0, length, "a part would be negative")
    starts = itertools.accumulate(lengths, initial=0)
    return [
        sliced(builder, x, {axis: (start, 1, length)}) for start, length in zip(starts, lengths, strict=False)
    ]
