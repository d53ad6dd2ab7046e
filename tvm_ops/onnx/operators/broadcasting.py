"""Broadcasting, where an open size may turn out to be 1."""

import functools
import itertools
from collections.abc import Sequence

from tvm_ops.graph.rearrangement import Loop
from tvm_ops.onnx.building import Builder, identity_loops
from tvm_ops.onnx.values import Extents, Tensor, Value
from tvm_ops.problem.sizes import Extent, is_open, larger, slots_of, smaller, surely


def broadcast(builder: Builder, shapes: Sequence[Extents], at_run_time: bool = False) -> Extents:
    """Open sizes must be equal, unless one may be 1 `at_run_time`, for operands that are `stretched`."""
    rank, found = max(map(len, shapes)), []
    for axis in range(rank):
        sizes = [shape[axis - rank] for shape in shapes if len(shape) >= rank - axis]
        sizes = [size for size in dict.fromkeys(sizes) if size != 1] or [1]
        free = at_run_time and any(
            _are_unrelated(builder, *pair) for pair in itertools.combinations(sizes, 2)
        )
        found.append(_largest(builder, sizes, axis) if free else builder.agreed(sizes, axis))
    return tuple(found)


def _are_unrelated(builder: Builder, first: Extent, second: Extent) -> bool:
    """Whether the file lets one be 1 while the other is not.

    Sizes that follow from the same named axes are meant to agree, as at a U-Net's sums, which must not pay
    for a copy. Nor must a model traced from PyTorch, whose user has no way to name its axes.
    """
    if builder.as_pytorch:
        return False
    if (first, second, True) in builder.requirements or (second, first, True) in builder.requirements:
        return False
    names = [{builder.axis_names[slot] for slot in slots_of(size)} for size in (first, second)]
    return names[0] != names[1] and not (surely(2, first) and surely(2, second))


def _largest(builder: Builder, sizes: list[Extent], axis: int) -> Extent:
    covering = [
        each
        for each in sizes
        if not is_open(each) or all(own == each or (own, each) in builder.broadcasts for own in sizes)
    ]
    result = covering[0] if covering else functools.reduce(larger, sizes)
    for size in sizes:
        if size != result:
            reached = size + (result - 1) * (1 - smaller(size - 1, 1))  # the size itself, unless that is 1
            builder.require(result, reached, f"the inputs differ on axis {axis}", equal=True)
            builder.broadcasts.add((size, result))
    return result


def stretched(builder: Builder, x: Value, shape: Extents) -> Value:
    """With the result's size on each axis that may or may not be 1."""
    loops = same = identity_loops(x.shape)
    for axis, (own, size) in enumerate(zip(x.shape, shape[len(shape) - x.ndim :], strict=True)):
        if is_open(own) and (own, size) in builder.broadcasts:
            loops = [*loops[:axis], (Loop(axis, smaller(own - 1, 1), size),), *loops[axis + 1 :]]
    return builder.strided_copy(x, loops) if isinstance(x, Tensor) and loops is not same else x
