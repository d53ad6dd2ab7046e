"""A convolution in its simplest equivalent form."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm_ops.problem.base import Axis, Operand
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, surely
from tvm_ops.problem.strides import Strided

_LEAST_RUN = 16


@dataclass(frozen=True)
class Sweep:
    """One axis as a gather: tap j of phase f at position q reads source cell q * step + first(f) +
    j * spacing, and adds to target cell q * phases + f.

    The forward contraction has one phase. The data contraction has one for each cell of the stride, each
    with only the taps that reach it, so no zeros are inserted. Methods take TVM expressions as well.
    """

    axis: Axis
    transposed: bool

    @functools.cached_property
    def source(self) -> Extent:
        return self.axis.out if self.transposed else self.axis.size

    @functools.cached_property
    def target(self) -> Extent:
        return self.axis.size if self.transposed else self.axis.out

    @functools.cached_property
    def phases(self) -> int:
        return self.axis.stride if self.transposed else 1

    @functools.cached_property
    def positions(self) -> Extent:
        return ceil_div(self.target, self.phases)

    @functools.cached_property
    def step(self) -> int:
        return 1 if self.transposed else self.axis.stride

    @functools.cached_property
    def _common(self) -> int:
        return math.gcd(self.phases, self.axis.dilation)

    @functools.cached_property
    def taps(self) -> int:
        """Of the phase that has most."""
        return -(-self.axis.kernel // (self.phases // self._common))

    @functools.cached_property
    def spacing(self) -> int:
        return -(self.axis.dilation // self._common) if self.transposed else self.axis.dilation

    @property
    def spread(self) -> int:
        """Between the positions of one of Winograd's tiles: each phase of a dilation is tiled by itself."""
        return self.axis.dilation

    def first_of_tile(self, tile: Any, positions: int) -> Any:
        """The first position, where a tile has that many."""
        return tile // self.spread * self.spread * positions + tile % self.spread

    def tap(self, phase: Any, j: Any) -> Any:
        """The index into the kernel."""
        period = self.phases // self._common
        if period == 1:
            return j
        inverse = pow(self.axis.dilation // self._common, -1, period)
        return (phase + self.axis.before) // self._common * inverse % period + j * period

    def has_tap(self, phase: Any, j: Any) -> list[Any]:
        """Conditions that must all hold."""
        tests = (
            [self.tap(phase, j) < self.axis.kernel]
            if self.axis.kernel % (self.phases // self._common)
            else []
        )
        return [*tests, (phase + self.axis.before) % self._common < 1] if self._common > 1 else tests

    def first(self, phase: Any) -> Any:
        if not self.transposed:
            return -self.axis.before
        return (phase + self.axis.before - self.tap(phase, 0) * self.axis.dilation) // self.phases

    def source_cell(self, target: Any, j: Any) -> Any:
        """The one that tap j reads for a target cell."""
        return target // self.phases * self.step + self.first(target % self.phases) + j * self.spacing

    def taps_of(self, phase: int) -> range:
        if not all(self.has_tap(phase, 0)):
            return range(0)
        return range(self.taps - (not all(self.has_tap(phase, self.taps - 1))))

    @functools.cached_property
    def extremes(self) -> tuple[int, int]:
        """The lowest and highest source cell that position 0 reads."""
        taps = ((phase, self.taps_of(phase)) for phase in range(self.phases))
        cells = [self.first(phase) + j * self.spacing for phase, js in taps if js for j in (js[0], js[-1])]
        return min(cells), max(cells)

    def span(self, positions: Extent) -> Extent:
        """Source cells under that many consecutive positions."""
        return (positions - 1) * self.step + self.extremes[1] - self.extremes[0] + 1

    @functools.cached_property
    def padded(self) -> bool:
        return self.extremes[0] < 0 or not surely(self.extremes[0] + self.span(self.positions), self.source)


@dataclass(frozen=True)
class Geometry:
    """`axes` are batch, depth, height and width; `channels` and `filters` count one group's.

    A channel index may stand for a channel and some taps: `channel_digits` lists its digits, most
    significant first, as (extent, stride in the weight). Digit `true_channel` is the real channel.
    """

    axes: tuple[Axis, ...]
    groups: Extent
    channels: Extent
    filters: Extent
    x: Strided
    y: Strided
    group_stride: int
    filter_stride: int
    tap_strides: tuple[int, ...]
    channel_digits: tuple[tuple[Extent, Extent], ...]
    true_channel: int = 0
    transposed: bool = False
    swapped: bool = False  # x and y have changed places
    interleaved: "Geometry | None" = None  # the one whose phases this one takes as channels

    @functools.cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        return tuple(Sweep(axis, self.transposed) for axis in self.axes)

    @property
    def source(self) -> Strided:
        return self.y if self.transposed else self.x

    @property
    def target(self) -> Strided:
        return self.x if self.transposed else self.y

    @property
    def source_channels(self) -> int:
        return self.filters if self.transposed else self.channels

    @property
    def target_channels(self) -> int:
        return self.channels if self.transposed else self.filters

    @functools.cached_property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.kernel for axis in self.axes[1:])

    def _digit(self, channel: Any, place: int, lowered: Callable[[Extent], Any] = int) -> Any:
        (taps, _), *rest = self.channel_digits
        if rest and is_open(count := rest[0][0]):  # a few comparisons cost less than a division
            tap = sum((channel >= lowered(count * each)).astype("int64") for each in range(1, taps))
            return channel - tap * lowered(count) if place else tap
        value = channel // math.prod(extent for extent, _ in self.channel_digits[place + 1 :])
        return value % self.channel_digits[place][0] if place else value

    def _mirrored_if_swapped(self, taps: Iterable[Any]) -> list[Any]:
        """From this geometry's taps to the weight's, or back."""
        pairs = zip(self.kernel, taps, strict=True)
        return [extent - 1 - tap if self.swapped else tap for extent, tap in pairs]

    def weight_offset(
        self, group: Any, source: Any, target: Any, taps: Sequence[Any], lowered: Callable[[Extent], Any]
    ) -> Any:
        """Of the weight that joins a source channel of a group to a target channel."""
        channel, filter_ = (target, source) if self.transposed else (source, target)
        digits = (
            self._digit(channel, place, lowered) * lowered(stride)
            for place, (_, stride) in enumerate(self.channel_digits)
        )
        stored = self._mirrored_if_swapped(taps)
        along = (tap * lowered(stride) for tap, stride in zip(stored, self.tap_strides, strict=True))
        return (
            group * lowered(self.group_stride)
            + filter_ * lowered(self.filter_stride)
            + sum(digits)
            + sum(along)
        )

    @property
    def has_tap_runs(self) -> bool:
        """Whether the taps that join a channel to a filter lie side by side, in order."""
        steps = (math.prod(self.kernel[axis + 1 :]) for axis in range(3))
        axes = zip(self.kernel, self.tap_strides, steps, strict=True)
        is_dense = all(taps == 1 or stride == step for taps, stride, step in axes)
        return is_dense and self.tap_strides[2] == 1 and not (self.interleaved or self.swapped)

    @property
    def has_filter_runs(self) -> bool:
        """Whether each filter's weights are one run of memory, of a cache line or more, at known strides."""
        strides = (*self.tap_strides, *(stride for _, stride in self.channel_digits))
        is_run = self.filter_stride == self.channels * math.prod(self.kernel) and not self.interleaved
        return is_run and surely(_LEAST_RUN, self.filter_stride) and not any(map(is_open, strides))

    def within_filter(self, place: Any, lowered: Callable[[Extent], Any]) -> tuple[Any, list[Any]]:
        """The channel and the taps at a place in such a run."""

        def digit(extent: Extent, stride: Extent) -> Any:
            if extent == 1:
                return 0
            return place // stride if extent * stride == self.filter_stride else place // stride % extent

        channel = 0
        for extent, stride in self.channel_digits:
            channel = channel * lowered(extent) + digit(extent, stride)
        return channel, self._mirrored_if_swapped(map(digit, self.kernel, self.tap_strides))

    @property
    def can_swap(self) -> bool:
        return len(self.channel_digits) == 1 and all(axis.stride == 1 for axis in self.axes)

    def swap(self) -> "Geometry":
        """At stride 1 a weight gradient is symmetric: y may slide over x, with the taps reversed."""
        axes = tuple(replace(a, size=a.out, out=a.size, before=a.reach - 1 - a.before) for a in self.axes)
        return replace(
            self, axes=axes, channels=self.filters, filters=self.channels, x=self.y, y=self.x, swapped=True,
            filter_stride=self.channel_digits[0][1], channel_digits=((self.filters, self.filter_stride),),
        )  # fmt: skip

    def split_into_phases(self) -> "Geometry":
        """Each phase of a stride as a channel of its own: a layer at stride 1 with a shorter kernel, whose
        last taps may be missing in some phases. Its x is not in memory, but is gathered along W."""
        strides, cells = [axis.stride for axis in self.axes[1:]], []
        for axis in self.axes[1:]:
            taps = ceil_div(axis.kernel, axis.stride)
            cells.append(Axis(axis.out + taps - 1, axis.out, taps))
        shape = (self.x.shape[0], self.channels * math.prod(strides), *(axis.size for axis in cells))
        return replace(
            self, axes=(self.axes[0], *cells), channels=shape[1], interleaved=self,
            x=Strided.of(Operand("x", shape, "float32", "NCDHW")),
            channel_digits=(*self.channel_digits, *zip(strides, self.tap_strides, strict=True)),
            tap_strides=tuple(map(operator.mul, strides, self.tap_strides)),
        )  # fmt: skip

    def phases_of(self, channel: Any) -> list[Any]:
        """Of a channel of a geometry that was split into phases, along D, H and W."""
        count = len(self.channel_digits)
        return [self._digit(channel, place) for place in range(count - 3, count)]

    def has_weight(self, channel: Any, taps: Sequence[Any]) -> list[Any]:
        """Conditions that must all hold."""
        if not self.interleaved:
            return []
        places = zip(self.interleaved.axes[1:], taps, self.phases_of(channel), strict=True)
        return [tap * a.stride + phase < a.kernel for a, tap, phase in places if a.kernel % a.stride]

    def bias_index(self, target_channel: Any, lowered: Callable[[Extent], Any]) -> Any:
        return self._digit(target_channel, self.true_channel, lowered) if self.transposed else target_channel


def _without(geometry: Geometry, place: int) -> Geometry:
    """Drops a spatial axis and adds a unit axis in front, which brings the real ones nearer to W."""

    def shifted(values: tuple[Any, ...], leading: int, unit: Any) -> tuple[Any, ...]:
        spatial = values[leading:]
        return (*values[:leading], unit, *spatial[: place - 1], *spatial[place:])

    x, y = (
        replace(volume, shape=shifted(volume.shape, 2, 1), strides=shifted(volume.strides, 2, 0))
        for volume in (geometry.x, geometry.y)
    )
    axes, taps = shifted(geometry.axes, 1, Axis()), shifted(geometry.tap_strides, 0, 0)
    return replace(geometry, axes=axes, x=x, y=y, tap_strides=taps)


def _tiles(axis: Axis, cells_to_spare: bool = False) -> bool:
    """Whether the windows cover every cell once, but for any that are left over at the end."""
    dense = axis.kernel == axis.stride and (axis.dilation == 1 or axis.kernel == 1)
    covered = axis.out * axis.kernel
    return (
        dense
        and axis.before == 0
        and (surely(covered, axis.size) if cells_to_spare else covered == axis.size)
    )


def _taps_as_channels(geometry: Geometry) -> Geometry | None:
    """Where windows tile W, the cells of a window can count as channels, if they are contiguous."""
    width, x = geometry.axes[3], geometry.x
    if (
        width.kernel == 1
        or not _tiles(width, is_open(width.size) and not geometry.transposed)
        or geometry.groups != 1
    ):
        return None
    digit, channels = (width.kernel, geometry.tap_strides[2]), geometry.channels * width.kernel
    if x.block == geometry.channels == x.strides[4]:
        block, digits, true = channels, (digit, *geometry.channel_digits), geometry.true_channel + 1
    elif x.planar and width.kernel % 8 == 0:
        block, digits, true = width.kernel, (*geometry.channel_digits, digit), geometry.true_channel
    else:
        return None
    shape, strides = (x.shape[0], channels, *x.shape[2:4], width.out), (*x.strides[:4], block)
    axes = (*geometry.axes[:3], Axis(width.out, width.out))
    x = Strided(shape, strides, block)
    return replace(geometry, axes=axes, x=x, channels=channels, channel_digits=digits, true_channel=true)


def _rows_joined(geometry: Geometry) -> Geometry | None:
    """Where H and W are both pointwise, they make one long row."""
    height, width = geometry.axes[2:]
    if height.size == 1 or not all(axis.kernel == 1 and _tiles(axis) for axis in (height, width)):
        return None
    if any(volume.strides[3] != volume.strides[4] * width.size for volume in (geometry.x, geometry.y)):
        return None
    size = height.size * width.size
    x, y = (replace(volume, shape=(*volume.shape[:4], size)) for volume in (geometry.x, geometry.y))
    return _without(replace(geometry, axes=(*geometry.axes[:3], Axis(size, size)), x=x, y=y), 2)


def _unit_dropped(geometry: Geometry) -> Geometry | None:
    real = [axis != Axis() for axis in geometry.axes]
    return next((_without(geometry, p) for p in (3, 2) if not real[p] and any(real[1:p])), None)


def _normal(axis: Axis) -> Axis:
    axis = replace(axis, dilation=1) if axis.kernel == 1 else axis
    if axis.out != 1:
        return axis
    # A lone window has no stride. Calling it the kernel leaves each cell one tap in the data contraction.
    return replace(axis, stride=axis.kernel if axis.dilation == 1 else 1)


@functools.lru_cache(maxsize=256)
def geometry_of(problem: Conv, swapped: bool = False, phased: bool = False) -> Geometry:
    if swapped or phased:
        return geometry_of(problem).swap() if swapped else geometry_of(problem).split_into_phases()
    weight = problem.weight
    stride = {letter: math.prod(weight.memory_shape[at + 1 :]) for at, letter in enumerate(weight.layout)}
    geometry = Geometry(
        axes=(Axis(problem.batch, problem.batch), *map(_normal, problem.axes)),
        groups=problem.groups,
        channels=problem.channels // problem.groups,
        filters=problem.filters // problem.groups,
        x=Strided.of(problem.x),
        y=Strided.of(problem.y),
        group_stride=stride["O"] * (problem.filters // problem.groups),
        filter_stride=stride["O"],
        tap_strides=(stride["D"], stride["H"], stride["W"]),
        channel_digits=((problem.channels // problem.groups, stride["I"]),),
        transposed=problem.contraction == "data",
    )
    steps = [_unit_dropped, _taps_as_channels, _rows_joined]
    if problem.epilogue.has_moments or (problem.prologue.parts and not geometry.transposed):
        steps.remove(_taps_as_channels)  # x's channels must stay its own
    if any(max(part.upsampling) > 1 for part in problem.prologue.parts):
        steps.clear()
    while simpler := next(filter(None, (step(geometry) for step in steps)), None):
        geometry = simpler
    return geometry
