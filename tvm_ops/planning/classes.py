"""The class of a problem: the same layer with its sizes left open, which one plan and one kernel serve.

A class holds what a kernel may assume: unit axes, whether windows overhang, a tiling with no cell to spare.
It also holds a typical size, for the planner. A kernel is right for every size that meets the assumptions,
whatever its volume.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tvm_ops.kernels.tiled.windows import MOST_OPEN_TAPS
from tvm_ops.problem.base import Axis, Problem
from tvm_ops.problem.channelwise import ChannelSum, ItemSum
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.grid_sample import GridSample
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.pool import AdaptivePool, Pool, Pooling
from tvm_ops.problem.products import Attention, BatchedProduct
from tvm_ops.problem.resample import MinMax, Tabulated
from tvm_ops.problem.resize import Resize
from tvm_ops.problem.rows import GatherRows, ScatterRows
from tvm_ops.problem.sequences import Accumulate, Arange
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, argument, assumed
from tvm_ops.problem.window_mean import WindowMean

# Where the classes of volume begin, in positions of the whole batch, and the typical volume of each.
# The common cubes of 8, 16 and 32 end their classes, since a plan for a larger volume costs them more.
# The three smallest are planned near their ends: there each block reads all of a deep layer's weights, so
# blocks that are too small cost more than blocks that are too large.
VOLUMES = (0, 65, 513, 4097, 32769, 262145)
TYPICAL_VOLUMES = (53, 396, 3190, 11600, 93000, 885000)
MANY_ITEMS = 8  # from here on, a batch is planned as a large one
_MANY_WEIGHTS, _NARROW, _DEEP_VOLUME = 64 * 64 * 27, 32, 200
# Positions of a layer with that many weights. A batch of two cubes of 8 fills large tiles exactly.
_LARGE_FROM, _STRIDED_LARGE_FROM = 1024, 257
_MIDDLING_EDGE = 24.0
_Windowed = TypeVar("_Windowed", Conv, Pool)
SHORT_RUN, _MOST_CELLS = 4, 2**47
_FEW, _MANY = 1.25, 24.0  # typical batches
_CHANNEL_STEP = 16
FEW_CHANNELS = 64  # more than these, in whole steps, are left open where they can be


def _typical(batch: int, edges: Sequence[int], volume: int = 0) -> tuple[Extent, float]:
    """The open batch, and the typical length of each edge that is not one."""
    volume = volume or TYPICAL_VOLUMES[bisect.bisect_right(VOLUMES, batch * math.prod(edges)) - 1]
    items, rank = _FEW if batch < MANY_ITEMS else _MANY, sum(edge > 1 for edge in edges)
    return argument(0, items), round(max(volume / items, 2**rank) ** (1 / max(rank, 1)), 1)


def _open_channels(slot: int, channels: int, typical: float) -> Extent:
    if channels <= FEW_CHANNELS or channels % _CHANNEL_STEP:
        return channels
    return argument(slot, typical, FEW_CHANNELS) // _CHANNEL_STEP * _CHANNEL_STEP


def _in_steps(slot: int, channels: int, step: int = _CHANNEL_STEP) -> Extent:
    """Any whole number of steps, if these channels are one."""
    steps = assumed(argument(slot, 1) // step, max(FEW_CHANNELS // step, 1), 1, MAX_EXTENT // step)
    return channels if channels % step else steps * step


def _spare(axis: Axis) -> int:
    """The cells after the last window, or below zero how far that overhangs."""
    return int(axis.size + axis.before - axis.span(axis.out))


def _open_axes(
    axes: Sequence[Axis], edge: float, longest: int, exact: bool, overhanging: bool = False
) -> list[Extent]:
    """The sizes and then the outs. An axis with one window stays as it is.

    At stride 1, or if `exact`, the spare cells are the same for all of the class. Else they are at least the
    first of these that holds: as many as padding alike at both ends leaves, any that start the last window
    inside, any at all. `overhanging` skips the first.
    """
    floors = [(-max(axis.before, 0), 1 - axis.reach, -MAX_EXTENT) for axis in axes]
    strided = [
        (axis, floor) for axis, floor in zip(axes, floors, strict=True) if axis.stride > 1 and axis.out > 1
    ]
    level = next(
        level
        for level in range(overhanging, 3)
        if all(_spare(axis) >= floor[level] for axis, floor in strided)
    )
    sizes, outs = [], []
    for slot, (axis, floor) in enumerate(zip(axes, floors, strict=True), 1):
        size, out, spare = axis.size, axis.out, _spare(axis)
        if out > 1:
            settled = axis.stride == 1 or exact
            most = spare if settled else max(spare, axis.stride - 1)
            first_size = axis.span(1) - axis.before + most
            least = max(1, 1 - (first_size - 1) // axis.stride)
            high = (
                max(least, 1 + (longest - first_size) // axis.stride) if longest < MAX_EXTENT else MAX_EXTENT
            )
            high = high if out <= high else MAX_EXTENT
            out = argument(slot + 3, max(edge, least + 1), least, high)
            size = axis.span(out) - axis.before
            size += spare if settled else assumed(argument(slot, 1) - size, 0, floor[level], most)
        sizes.append(size)
        outs.append(out)
    return [*sizes, *outs]


@functools.singledispatch
def class_of(problem: Problem) -> Problem:
    """Of a problem that treats all positions alike, and whose extents begin with its batch and size.

    Memory bounds it, and its kernel cuts any volume into tasks as it runs, so one class does.
    """
    edge = round(TYPICAL_VOLUMES[-1] ** (1 / 3), 1)
    sizes = (argument(slot, edge) for slot in (1, 2, 3))
    return problem.with_extents([argument(0, _FEW), *sizes, *_channels_of(problem)])


def _channels_of(problem: Problem) -> Sequence[Extent]:
    if isinstance(problem, Concat):
        return [_in_steps(slot, count) for slot, count in enumerate(problem.channels, 4)]
    if isinstance(problem, Normalize):
        groups = 1 if problem.groups == problem.channels else max(problem.groups, 1)
        vector = 1 if problem.layout == "NCDHW" else _CHANNEL_STEP
        return [_in_steps(4, problem.channels, math.lcm(groups, vector))]
    if isinstance(problem, ChannelSum) and problem.layout == "NDHWC":
        return [_in_steps(4, problem.channels)]
    if isinstance(problem, Elementwise):
        alike = all(len(set(span)) in (0, 5) for span in problem.spans)  # then the cells are one long run
        return [argument(4, 32) if alike else _in_steps(4, problem.channels)]
    return problem.extents[4:]


def classes_of(problem: Problem) -> list[Problem]:
    """Its class, and then any other that a network should compile now, to wait for none at a new size."""
    if not isinstance(problem, Conv):
        return [class_of(problem)]
    volumes = _few_volumes(problem).values()
    return list(dict.fromkeys([class_of(problem), *(_conv_class(problem, volume) for volume in volumes)]))


def volumes_of(problem: Problem) -> tuple[int, ...]:
    """The volumes at which a class of it may begin, in order."""
    few = _few_volumes(problem) if isinstance(problem, Conv) else {}
    return tuple(sorted({*VOLUMES[:2], *few})) if few else VOLUMES


def _few_volumes(problem: Conv) -> dict[int, int]:
    """Where each class begins, and its typical volume. Empty for a layer that has all of VOLUMES.

    With channels last, as networks run, a plan hardly follows the volume, until that is so small that reading
    the weights takes longer than using them. Wide layers are deep ones, and meet smaller volumes.
    """
    if "NDHWC" not in (problem.x_layout, problem.y_layout):
        return {}
    if problem.weight.elements >= _MANY_WEIGHTS:
        is_strided = any(1 < axis.stride < axis.kernel for axis in problem.axes)
        return {0: _DEEP_VOLUME, _STRIDED_LARGE_FROM if is_strided else _LARGE_FROM: TYPICAL_VOLUMES[3]}
    return {0: TYPICAL_VOLUMES[-1 if min(problem.channels, problem.filters) <= _NARROW else -2]}


@class_of.register
def _of_conv(problem: Conv) -> Problem:
    reached = [typical for least, typical in _few_volumes(problem).items() if problem.volume >= least]
    return _conv_class(problem, max(reached, default=0))


def _conv_class(problem: Conv, volume: int) -> Problem:
    if volume and (larger := _without_spent_axes(problem)) != problem:
        kind = _conv_class(larger, volume)
        if kind.holds(problem):
            return kind
    batch, edge = _typical(problem.batch, [axis.out for axis in problem.axes], volume)
    # The data contraction writes every cell of x, which is a matrix product only if the windows tile it.
    strided = [axis for axis in problem.axes if axis.stride > 1]
    exact = problem.contraction == "data" and all(
        axis.kernel == axis.stride and not _spare(axis) for axis in strided
    )
    channels = problem.channels
    if _is_matrix_product(problem):  # in classes of four times the channels
        channels = _open_channels(
            7, channels, FEW_CHANNELS * 4 ** math.ceil(math.log(channels / FEW_CHANNELS, 4)) / 2
        )
    return problem.with_extents([batch, *_open_axes(problem.axes, edge, MAX_EXTENT, exact), channels])


def _without_spent_axes(problem: _Windowed) -> _Windowed:
    """Two positions on each axis that a network has only strided down to one, and that a larger scan has not.

    A padded window tells such an axis from one that a 2D layer lacks. Without one, all three must be spent.
    """
    spent = [axis.out == 1 and axis.reach <= axis.stride + 2 * axis.before for axis in problem.axes]
    if problem.volume >= VOLUMES[1]:
        return problem
    is_cube = all(spent) and len({(axis.kernel, axis.stride) for axis in problem.axes}) == 1
    axes: Any = tuple(
        replace(axis, size=axis.size + axis.stride, out=2)
        if is_spent and (is_cube or axis.before > 0)
        else axis
        for axis, is_spent in zip(problem.axes, spent, strict=True)
    )
    return replace(problem, axes=axes)


def _is_matrix_product(problem: Conv) -> bool:
    """And one that reads its channels as they lie, however many they are."""
    norms = [part.normalization for part in problem.prologue.parts]
    return (
        (problem.contraction, problem.groups, problem.x_layout) == ("forward", 1, "NDHWC")
        and problem.x_dtype == problem.weight_dtype == problem.sum_dtype
        and all(
            (axis.kernel, axis.stride, axis.before, _spare(axis)) == (1, 1, 0, 0) for axis in problem.axes
        )
        and problem.filters >= _CHANNEL_STEP
        and len(norms) <= 1
        and all(norm is None or norm.groups == problem.channels for norm in norms)
    )


def _longest_edge(sizes: Sequence[int], outs: Sequence[int]) -> int:
    """That which keeps a volume's flat indices within 32 bits, or the limit if an edge is longer already."""
    fixed = math.prod(size for size, out in zip(sizes, outs, strict=True) if out == 1)
    longest = int(((2**31 - 2) / fixed) ** (1 / max(1, sum(out > 1 for out in outs))))
    return (
        longest
        if all(size <= longest for size, out in zip(sizes, outs, strict=True) if out > 1)
        else MAX_EXTENT
    )


def _typical_pooling(problem: Pooling, edges: Sequence[int]) -> tuple[Extent, float]:
    """Memory bounds it at any volume, unless vectors run along rows that are too short to fill them."""
    if problem.layout != "NCDHW":
        return _typical(1, edges, TYPICAL_VOLUMES[4])
    return _typical(1, edges, TYPICAL_VOLUMES[1 if problem.batch * math.prod(edges) < VOLUMES[3] else 3])


@class_of.register
def _of_pool(problem: Pool) -> Problem:
    """Windows that do not overlap leave whole vectors of channels open, since a U-Net has them at each width.

    A maximum takes windows that overhang at no cost, so that `ceil_mode` makes no further class.
    """
    is_small = problem.layout == "NDHWC" and all(axis.reach <= MOST_OPEN_TAPS for axis in problem.axes)
    if (
        is_small
        and (larger := _without_spent_axes(problem)) != problem
        and (kind := _of_pool(larger)).holds(problem)
    ):
        return kind
    is_apart = problem.layout == "NDHWC" and all(axis.reach <= axis.stride for axis in problem.axes)
    batch, edge = _typical_pooling(problem, problem.sizes[1])
    if problem.backward and not is_apart:  # it may be scattered, if its volumes fit in the cache
        batch, edge = _typical(problem.batch, problem.sizes[1])
    sizes = _open_axes(problem.axes, edge, _longest_edge(*problem.sizes), False, problem.kind == "max")
    # A gradient's addresses would cost more than the stores of a lone vector.
    is_shared = is_apart and problem.channels > _CHANNEL_STEP * problem.backward
    return problem.with_extents(
        [batch, *sizes, _in_steps(7, problem.channels) if is_shared else problem.channels]
    )


@class_of.register
def _of_adaptive_pool(problem: AdaptivePool) -> Problem:
    """The result's size is fixed, except where it follows x's by a small whole factor."""
    batch, edge = _typical(problem.batch, problem.size)
    if problem.layout == "NDHWC" and not problem.backward:
        if problem.size == problem.out == (1, 1, 1):  # a small scan, at the end of a classifier
            problem = replace(problem, size=(2, 2, 2))
        batch, edge = _typical_pooling(problem, problem.size)
    longest = _longest_edge(problem.size, problem.size)
    pairs = list(zip(problem.size, problem.out, strict=True))
    slides = all(
        size % out == 0 and size // out <= MOST_OPEN_TAPS and (out > 1 or size == 1) for size, out in pairs
    )
    sizes, outs = [], []
    for slot, (size, out) in enumerate(pairs, 1):
        if size > 1 and (slides or size == out):
            factor = size // out
            out = argument(slot + 3, max(edge / factor, 1), 1, longest // factor)
            size = out * factor
        elif size > 1:
            size = argument(slot, edge, 1, longest)
        sizes.append(size)
        outs.append(out)
    return problem.with_extents([batch, *sizes, *outs])


def _open_run(slot: int, count: int) -> Extent:
    """The length of a contiguous run. A short one stays fixed, and is then a vector of its own."""
    return count if count <= SHORT_RUN else argument(slot, 64, 1, _MOST_CELLS)


@class_of.register
def _of_item_sum(problem: ItemSum) -> Problem:
    """Each extent may be a product of several axes."""
    batch, *size, divisor = (argument(slot, _MIDDLING_EDGE, 1, _MOST_CELLS) for slot in (0, 1, 2, 3, 5))
    channels = argument(4, 1024, 1, _MOST_CELLS) if problem.any_channels else problem.channels
    return problem.with_extents([batch, *size, channels, divisor])


@class_of.register
def _of_resize(problem: Resize) -> Problem:
    sizes: list[Extent] = [argument(slot, _MIDDLING_EDGE) for slot in (1, 2, 3)]
    outs: list[Extent] = [argument(slot, 2 * _MIDDLING_EDGE) for slot in (4, 5, 6)]
    for axis in filter(problem.keeps, range(3)):
        sizes[axis] = outs[axis] = sizes[axis] if problem.scales[axis] in (0, 1) else 1
    channels = problem.channels
    if problem.layout == "NCDHW":
        channels = argument(7, 32)
    elif channels % _CHANNEL_STEP == 0:
        channels = argument(7, 32, _CHANNEL_STEP) // _CHANNEL_STEP * _CHANNEL_STEP
    return problem.with_extents([argument(0, _FEW), *sizes, *outs, channels])


@class_of.register
def _of_grid_sample(problem: GridSample) -> Problem:
    sizes = (argument(slot, _MIDDLING_EDGE) for slot in range(1, 7))
    channels = argument(7, 32) if problem.layout == "NCDHW" else problem.channels
    return problem.with_extents([argument(0, _FEW), *sizes, channels])


def _any_offset(slot: int) -> Extent:
    return argument(slot, 1, -_MOST_CELLS, _MOST_CELLS)


@class_of.register
def _of_strided_copy(problem: StridedCopy) -> Problem:
    """Of the strides it keeps the last short one, which says along which axis x is best read."""
    rank = len(problem.shape)
    shape = [argument(slot, _MIDDLING_EDGE, 1, _MOST_CELLS) for slot in range(rank - 1)]
    strides = [_any_offset(slot) for slot in range(rank, 2 * rank)]
    for axis in reversed(range(rank)):
        if abs(problem.strides[axis]) <= (SHORT_RUN if axis == rank - 1 else 1):
            strides[axis] = problem.strides[axis]
            break
    rest = [_any_offset(2 * rank), argument(2 * rank + 1, TYPICAL_VOLUMES[-1], 1, _MOST_CELLS)]
    return problem.with_extents([*shape, _open_run(rank - 1, problem.shape[-1]), *strides, *rest])


@class_of.register
def _of_rows(problem: GatherRows | ScatterRows | Accumulate) -> Problem:
    last = len(problem.extents) - 1
    counts = (argument(slot, _MIDDLING_EDGE, 1, _MOST_CELLS) for slot in range(last))
    return problem.with_extents([*counts, _open_run(last, problem.width)])


@class_of.register
def _of_arange(problem: Arange) -> Problem:
    count = argument(0, _MIDDLING_EDGE, 1, _MOST_CELLS)
    return problem.with_extents([count, _any_offset(1), _any_offset(2)])


@class_of.register
def _of_pad(problem: Pad) -> Problem:
    rank, changed = len(problem.shape), problem.changed_axes
    shape, out = ([argument(first + axis, _MIDDLING_EDGE) for axis in range(rank)] for first in (0, rank))
    if changed < rank and problem.mode != "constant":
        shape[-1] = _open_run(rank - 1, problem.shape[-1])
    before = [_any_offset(2 * rank + axis) if axis < changed else 0 for axis in range(rank)]
    return problem.with_extents([*shape, *out[:changed], *shape[changed:], *before])


@class_of.register
def _of_product(problem: BatchedProduct | Attention) -> Problem:
    """Of each matrix it keeps a stride of zero or one, which says along which axis that is best read."""
    slots, fields = itertools.count(), dict[str, Any]()
    for name in problem.extent_fields:
        given = getattr(problem, name)
        if name in problem.placements:
            strides: list[Extent] = [argument(next(slots), 64, 0, _MOST_CELLS) for _ in given]
            strides[-2:] = (
                own if own <= 1 else opened for own, opened in zip(given[-2:], strides[-2:], strict=True)
            )
            if isinstance(problem, Attention) and name == "bias" and problem.shares_bias:
                strides[1 : 1 + len(problem.batch)] = [0] * len(problem.batch)
            fields[name] = tuple(strides)
        elif name == "band":
            fields[name] = tuple(_any_offset(next(slots)) for _ in given)
        elif isinstance(given, tuple):
            fields[name] = tuple(argument(next(slots), _MIDDLING_EDGE) for _ in given)
        else:
            fields[name] = argument(next(slots), _MIDDLING_EDGE)
    return replace(problem, **fields)


@class_of.register
def _of_any_size(problem: Tabulated | MinMax | WindowMean) -> Problem:
    return problem.with_extents([argument(slot, _MIDDLING_EDGE) for slot in range(len(problem.extents))])
