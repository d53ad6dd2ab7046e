"""A scan as nnU-Net's network takes it: transposed, cropped, normalised and resampled, a slab at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tvm_ops.predict.formats import library
from tvm_ops.predict.nnunet.labels import resampled_labels
from tvm_ops.predict.nnunet.plans import Normalization, Recipe
from tvm_ops.predict.resampling import resampled
from tvm_ops.predict.scans import Scan
from tvm_ops.predict.volume import LazyVolume, Volume, slabs
from tvm_ops.runtime import limits

_BYTES_PER_VOXEL = 16  # of the temporary arrays
_LEAST_SCALE = 1e-8
_OUTSIDE = -1  # the label of the zeros around the body


class Preprocessed:
    """`volume` is the network's input. It stands for the transposed scan's `box`, of `cropped` voxels."""

    def __init__(self, scan: Scan, recipe: Recipe) -> None:
        if scan.channels[0].image.voxels.ndim < len(recipe.patch):
            raise ValueError("it is 2D, and the model takes 3D scans")
        whole = [each.voxels.transpose(recipe.transpose) for each in scan.channels]
        self.box = _nonzero_box(whole)
        channels = [each[self.box] for each in whole]
        self.cropped = channels[0].shape
        self.spacing = tuple(scan.channels[0].spacing[axis] for axis in recipe.transpose)
        self.new_spacing = (self.spacing[0], *recipe.spacing)[-3:]
        self._size = self._new_size() if recipe.resamples else self.cropped

        masked = any(each.masked for each in recipe.normalizations)
        inside = _inside(channels) if masked or scan.previous else None
        if scan.previous:
            labels = scan.previous.voxels.transpose(recipe.transpose)[self.box].astype(np.int32)
            labels[(labels == 0) & ~inside] = _OUTSIDE  # type: ignore[operator]
            inside = labels >= 0
        steps = [
            _normalizer(channel, each, inside if each.masked else None)
            for channel, each in zip(channels, recipe.normalizations, strict=True)
        ]

        def normalize(slab: np.ndarray, planes: slice) -> None:
            for values, step in zip(slab, steps, strict=True):
                step(values, planes)

        normalized = LazyVolume((len(channels), *self.cropped), np.float32, normalize)
        apart = recipe.data.apart(self.spacing, self.new_spacing)
        self.volume = resampled(normalized, self._size, recipe.data.order, apart, recipe.data.order_apart)
        if scan.previous and recipe.previous:
            if self._size != self.cropped:
                apart = recipe.previous.apart(self.spacing, self.new_spacing)
                labels = resampled_labels(labels, self._size, recipe.previous, apart)
            self.volume = _with_one_hot(self.volume, labels, recipe.foreground)

    def _new_size(self) -> tuple[int, ...]:
        edges = zip(self.spacing, self.new_spacing, self.cropped, strict=True)
        size = tuple(round(old / new * count) for old, new, count in edges)
        spacing, shown = "x".join(f"{each:g}" for each in self.spacing[::-1]), "x".join(map(str, size[::-1]))
        cause = f"its spacing of {spacing} gives a size of {shown} voxels at the model's"
        if min(size) < 1:
            raise ValueError(f"{cause}: check the header's units")
        # It is never held whole, but one that could not be would run for days.
        limits.check_fits(4 * math.prod(size), f"{cause}, which")
        return size


def gathered(volume: Volume) -> np.ndarray:
    """As one array."""
    whole = np.empty(volume.shape, np.float32)
    for planes in _slabs(volume.shape[1:]):
        whole[:, planes] = volume[:, planes]
    return whole


def _slabs(shape: Sequence[int]) -> Iterator[slice]:
    return slabs(shape[0], _BYTES_PER_VOXEL * math.prod(shape[1:]))


def _nonzero(channels: Sequence[np.ndarray], planes: slice) -> np.ndarray:
    return np.logical_or.reduce([each[planes] != 0 for each in channels])


def _nonzero_box(channels: Sequence[np.ndarray]) -> tuple[slice, ...]:
    """All of a scan that is all zero."""
    depth, *plane = channels[0].shape
    deep, shadow = np.zeros(depth, bool), np.zeros(plane, bool)
    for planes in _slabs(channels[0].shape):
        nonzero = _nonzero(channels, planes)
        deep[planes] = nonzero.any((1, 2))
        shadow |= nonzero.any(0)
    lines: Any = (deep, shadow.any(1), shadow.any(0))
    return tuple(slice(int(line.argmax()), len(line) - int(line[::-1].argmax())) for line in lines)


def _inside(channels: Sequence[np.ndarray]) -> np.ndarray:
    """All but the zeros that are joined, face to face, to the border."""
    inside = np.empty(channels[0].shape, bool)
    for planes in _slabs(inside.shape):
        inside[planes] = _nonzero(channels, planes)
    if inside.all() or min(inside.shape) < 3:
        return inside
    itk = library("SimpleITK")
    return itk.GetArrayFromImage(itk.BinaryFillhole(itk.GetImageFromArray(inside.view(np.uint8)))).view(bool)


def _normalizer(
    channel: np.ndarray, normalization: Normalization, inside: np.ndarray | None
) -> Callable[[np.ndarray, slice], None]:
    """It writes those planes of the channel, normalised, into an array."""
    shift, scale = _shift_and_scale(channel, normalization, inside)
    shift, scale = np.float32(shift), np.float32(max(scale, _LEAST_SCALE))

    def normalize(values: np.ndarray, planes: slice) -> None:
        values[:] = channel[planes]
        if normalization.ct:
            np.clip(values, *normalization.ct[:2], out=values)
        values -= shift
        values /= scale
        if inside is not None:
            np.copyto(values, channel[planes], casting="unsafe", where=~inside[planes])

    return normalize


def _shift_and_scale(
    channel: np.ndarray, normalization: Normalization, inside: np.ndarray | None
) -> tuple[Any, Any]:
    match normalization.scheme:
        case "CTNormalization":
            return normalization.ct[2], normalization.ct[3]
        case "ZScoreNormalization":
            return _mean_and_deviation(channel, inside)
        case "RescaleTo01Normalization":
            least = float(channel.min())
            return least, float(channel.max()) - least
        case "RGBTo01Normalization":
            if channel.min() < 0 or channel.max() > 255:
                raise ValueError("the model takes colours from 0 to 255, and the scan has other values")
            return 0, 255
    return 0, 1


def _mean_and_deviation(channel: np.ndarray, inside: np.ndarray | None) -> tuple[float, float]:
    parts = (channel[at] if inside is None else channel[at][inside[at]] for at in _slabs(channel.shape))
    moments = [(part.size, part.mean(dtype=float), part.var(dtype=float)) for part in parts if part.size]
    if not moments:
        return 0, 1
    counts, means, variances = np.transpose(moments)
    mean = np.average(means, weights=counts)
    return mean, math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))


def _with_one_hot(volume: Volume, labels: np.ndarray, foreground: Sequence[int]) -> Volume:
    channels = volume.shape[0]

    def fill(slab: np.ndarray, planes: slice) -> None:
        slab[:channels] = volume[:, planes]
        for values, label in zip(slab[channels:], foreground, strict=True):
            values[:] = labels[planes] == label

    return LazyVolume((channels + len(foreground), *labels.shape), np.float32, fill)
