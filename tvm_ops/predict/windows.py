"""Networks over the windows of a volume, with means kept only for the cells that are still open.

Windows run in order along one axis. The means are a ring buffer along it, one cell longer than a window, and
whatever the next windows cannot change is handed out and forgotten.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tvm_ops.predict import kernels
from tvm_ops.predict.taps import Taps
from tvm_ops.predict.volume import Volume, slabs
from tvm_ops.problem.sizes import round_up
from tvm_ops.runtime import limits

Network = Callable[[np.ndarray], np.ndarray]  # from (1, channels, *patch) to (1, classes, *patch)
Allocator = Callable[[int], np.ndarray]  # of float32 means for that many classes


@dataclass(frozen=True)
class Windows:
    """The product of each axis's ascending `starts`, which together cover the volume.

    Cells outside the volume read as zero. `weights` has a window's shape, and is positive.
    """

    starts: Sequence[Sequence[int]]
    weights: np.ndarray

    def __len__(self) -> int:
        return math.prod(map(len, self.starts))

    def starts_over(self, axis: int, cells: slice) -> list[int]:
        """Of the windows that hold any of those cells."""
        return [at for at in self.starts[axis] if cells.start - self.weights.shape[axis] < at < cells.stop]

    def read_by(self, taps: Sequence[Taps]) -> Self:
        return type(self)([self.starts_over(axis, each.span) for axis, each in enumerate(taps)], self.weights)


@dataclass(frozen=True)
class Part:
    """A `box` of the result. It is valid until the next part is asked for."""

    box: tuple[slice, ...]
    _means: np.ndarray
    _taps: Sequence[Taps]

    def labels(self, regions: Sequence[int] | None = None) -> np.ndarray:
        """The argmax, or the last of the `regions` whose logit is positive, and else zero."""
        return kernels.resample_labels(self._means, self._taps, regions)

    def logits(self) -> np.ndarray:
        """Perhaps a view of the means, which does not outlast the part."""
        if all(axis.is_identity for axis in self._taps):
            return self._means[:, *(axis.span for axis in self._taps)]
        found = np.empty((len(self._means), *map(len, self._taps)), np.float32)
        kernels.resample(self._means, self._taps, found)
        return found

    def probabilities(self, sigmoid: bool = False) -> np.ndarray:
        return kernels.probabilities_of(kernels.dense(self.logits(), np.float32), sigmoid)


def predict(
    axis: int, networks: Sequence[Network], volume: Volume, windows: Windows, mirror: Sequence[int],
    taps: Sequence[Taps], on_call: Callable[[], Any], whole: Allocator | None = None,
) -> Iterator[Part]:  # fmt: skip
    """The mean of the networks over all windows and mirror images, resampled by `taps`, in parts.

    The parts come in order along `axis`, which must be 0 for a lazy volume. Only the windows that `taps` read
    from are run. A caller who keeps all the means provides their array by `whole`, which replaces the ring.
    """
    windows, weights = windows.read_by(taps), kernels.dense(windows.weights, np.float32)
    mirrors = list(itertools.product(*((False, True) if each in mirror else (False,) for each in range(3))))
    means, layers = _Means(axis, taps, weights, whole), list(windows.starts[axis])
    for layer, following in zip(layers, [*layers[1:], math.inf], strict=True):
        first = max(layer, 0)
        slab = kernels.dense(volume[:, *_along(axis, slice(first, layer + weights.shape[axis]))], np.float32)
        for start in itertools.product(*_replaced(windows.starts, axis, [layer])):
            for network, flips in itertools.product(networks, mirrors):
                window = _window(slab, _replaced(start, axis, layer - first), weights.shape, flips)
                means.add(kernels.dense(network(window)[0], np.float32), start, flips)
                on_call()
        del slab  # before the next is read
        yield from means.finished(following)


def _replaced(values: Sequence[Any], axis: int, value: Any) -> list[Any]:
    return [*values[:axis], value, *values[axis + 1 :]]


def _along(axis: int, cells: Any) -> list[Any]:
    return [*[slice(None)] * axis, cells]


def _window(
    slab: np.ndarray, start: Sequence[int], patch: Sequence[int], flips: Sequence[bool]
) -> np.ndarray:
    """A new array, which a network may keep or overwrite."""
    window, tables = np.empty((1, len(slab), *patch), np.float32), []
    for first, length, flipped, size in zip(start, patch, flips, slab.shape[1:], strict=True):
        cells = np.arange(first, first + length, dtype=np.int32)[:: -1 if flipped else 1]
        tables.append(np.where((cells >= 0) & (cells < size), cells, -1))
    kernels.take(slab, tables, window[0])
    return window


class _Means:
    """Of the cells that the taps read, counted from the first of those."""

    def __init__(self, axis: int, taps: Sequence[Taps], weights: np.ndarray, whole: Allocator | None) -> None:
        self._axis, self._weights, self._allocate = axis, weights, whole or self._ring_buffer
        self._origin = [each.span.start for each in taps]
        self._taps = [each.counted_from(each.span.start) for each in taps]
        size = [each.span.stop for each in self._taps]
        # The spare cell is the last finished one, which linear resampling pairs with the next.
        self._length = size[axis]
        self._ring = self._length if whole else min(self._length, weights.shape[axis] + 1)
        self._totals = np.zeros(_replaced(size, axis, self._ring), np.float32)
        self._means = np.empty(0, np.float32)  # until the first result tells the classes
        self._closed = self._handed_out = 0  # cells of the means, and of the result

    def _ring_buffer(self, classes: int) -> np.ndarray:
        limits.check_fits(classes * self._totals.nbytes, "a layer of windows")
        return np.zeros((classes, *self._totals.shape), np.float32)

    def add(self, logits: np.ndarray, start: Sequence[int], flips: Sequence[bool]) -> None:
        if not self._means.size:
            self._means = self._allocate(len(logits))
        if len(logits) != len(self._means):
            raise ValueError(f"a model gave {len(logits)} channels, after {len(self._means)} before")
        axis, ring = self._axis, self._ring
        start = [at - origin for at, origin in zip(start, self._origin, strict=True)]
        end = min(start[axis] + self._weights.shape[axis], self._length)
        for lap in range(max(start[axis], 0) // ring * ring, end, ring):
            place = _replaced(start, axis, start[axis] - lap)
            kernels.add_window(logits, self._weights, place, flips, self._means, self._totals)

    def finished(self, next_start: float) -> Iterator[Part]:
        """The parts of the result that read only cells before the next window."""
        axis, ring, cells = self._axis, self._ring, self._taps[self._axis].cells
        closed = int(min(max(next_start - self._origin[axis], 0), self._length))
        whole, ready = [slice(0, len(each)) for each in self._taps], bisect_left(cells[:, -1], closed)
        while (first := self._handed_out) < ready:
            # A part ends where the ring does, so that it can be a view.
            self._handed_out = bisect_left(cells[:, 0], round_up(int(cells[first, 0]) + 1, ring), hi=ready)
            yield from self._parts(_replaced(whole, axis, slice(first, self._handed_out)))
        self._totals[*_along(axis, np.arange(self._closed, closed) % ring)] = 0
        self._closed = closed

    def _parts(self, box: Sequence[slice]) -> Iterator[Part]:
        depth, height, width = (cells.stop - cells.start for cells in box)
        for planes in slabs(depth, 4 * len(self._means) * max(height * width, self._totals[0].size)):
            own = (slice(box[0].start + planes.start, box[0].start + planes.stop), *box[1:])
            taps = [each[cells] for each, cells in zip(self._taps, own, strict=True)]
            yield Part(own, self._means, _replaced(taps, self._axis, taps[self._axis].wrapped(self._ring)))
