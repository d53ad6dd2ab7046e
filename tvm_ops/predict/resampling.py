"""Volumes at another size, as scikit-image's `resize` gives them with mode="edge" and no anti-aliasing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ops.predict import kernels
from tvm_ops.predict.taps import ORDERS, Taps
from tvm_ops.predict.volume import LazyVolume, Volume, slabs
from tvm_ops.problem import arguments
from tvm_ops.problem.resample import MinMax
from tvm_ops.runtime.arrays import Form, as_array


def resample(x: Any, size: int | Sequence[int], *, order: int = 1) -> np.ndarray:
    """x of shape (N, C, *spatial) at another `size`, with cell centres aligned and edges repeated.

    Order 0 takes the nearest cell and keeps the type. Order 1 is linear, and order 3 is a B-spline that is
    clipped to the range of its item's channel. They give float32, or float64 for a type that needs it.
    """
    x = as_array("x", x)
    check_scan(x.shape, x.dtype)
    if order not in ORDERS or isinstance(order, bool):
        raise ValueError(f"order must be 0, 1 or 3, not {arguments.shown(order)}")
    size = arguments.per_axis("size", size, x.ndim - 2, 1, arguments.MAX_EXTENT)
    arguments.check_fits("the result", (*x.shape[:2], *size))
    # In the order of memory, which for a NIfTI file's array is the reverse. Unit axes would waste vectors.
    axes = (0, 1, *sorted(range(2, x.ndim), key=lambda axis: (x.shape[axis] > 1, -abs(x.strides[axis]))))
    dtype = _result_dtype(x.dtype, order)
    y = Form((*x.shape[:2], *size), f"V{dtype.itemsize}", axes).empty().view(dtype)
    if y.size:
        volumes, results = (in_3d(each.transpose(axes)) for each in (x, y))
        taps = _taps(volumes.shape[2:], results.shape[2:], (order,) * 3, dtype)
        if _overshoots(taps):
            kernels.compile_together([MinMax(1, 1, dtype.name), kernels.resample_problem(dtype.name)], True)
        for volume, result in zip(volumes, results, strict=True):
            _fill(result, volume, taps, _limits(volume, taps, dtype, by_plane=False))
    return y


def check_scan(shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    if not 3 <= len(shape) <= 5:
        raise ValueError(f"x must be (batch, channels, and one to three spatial axes), not {tuple(shape)}")
    if 0 in shape[2:]:
        raise ValueError(f"x has an empty spatial axis: its shape is {tuple(shape)}")
    check_real("x", dtype)


def check_real(name: str, dtype: np.dtype[Any]) -> None:
    if (dtype.kind not in "biuf" and dtype.name != "bfloat16") or dtype.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers of up to 64 bits, not {dtype}")


def in_3d(array: np.ndarray, leading: int = 2) -> np.ndarray:
    """A view with unit axes before its spatial ones, which follow the `leading` axes."""
    return np.expand_dims(array, tuple(range(leading, 2 * leading + 3 - array.ndim)))


def resampled(
    volume: Volume, size: Sequence[int], order: int, apart: int | None = None, order_apart: int = 0
) -> Volume:
    """The volume at another size, computed as its planes are read.

    With an axis `apart`, each slice across it is resized and clipped alone, and then that axis is resized by
    `order_apart`. Any but the depth at order 0 is computed at once.
    """
    if order not in ORDERS or order_apart not in ORDERS:
        raise ValueError(f"resampling has the orders 0, 1 and 3, not {order} and {order_apart}")
    if tuple(size) == volume.shape[1:]:
        return volume
    if apart is None or (apart, order_apart) == (0, 0):
        return _lazily(volume, size, (order if apart is None else 0, order, order), apart is not None)
    slices = np.moveaxis(volume[:, :], apart + 1, 1)
    in_plane = [length for axis, length in enumerate(size) if axis != apart]
    slices = resampled(slices, (slices.shape[1], *in_plane), order, apart=0)[:, :]
    return np.moveaxis(resampled(slices, (size[apart], *in_plane), order_apart)[:, :], 1, apart + 1)


def _lazily(volume: Volume, size: Sequence[int], orders: Sequence[int], by_plane: bool) -> Volume:
    dtype = _result_dtype(volume.dtype, max(orders))
    taps = _taps(volume.shape[1:], size, orders, dtype)
    limits = _limits(volume, taps, dtype, by_plane)

    def fill(slab: np.ndarray, planes: slice) -> None:
        span = taps[0][planes].span
        own = [taps[0][planes].counted_from(span.start), *taps[1:]]
        _fill(slab, volume[:, span], own, None if limits is None else limits[:, planes])

    return LazyVolume((volume.shape[0], *size), dtype, fill)


def _result_dtype(dtype: np.dtype[Any], order: int) -> np.dtype[Any]:
    return np.result_type(dtype, np.float32) if order else dtype


def _taps(size: Sequence[int], out: Sequence[int], orders: Sequence[int], dtype: np.dtype[Any]) -> list[Taps]:
    precision = "float64" if dtype == np.float64 else "float32"
    return [Taps.of(*axis, precision) for axis in zip(size, out, orders, strict=True)]


def _overshoots(taps: Sequence[Taps]) -> bool:
    return any(axis.count > 2 for axis in taps)


def _limits(volume: Volume, taps: Sequence[Taps], dtype: np.dtype[Any], by_plane: bool) -> np.ndarray | None:
    """For each channel and each plane of the result, the range of that channel or of the plane it reads."""
    if not _overshoots(taps):
        return None
    channels, depth, height, width = volume.shape
    parts = slabs(depth, channels * height * width * dtype.itemsize)
    ranges = np.hstack([kernels.plane_ranges(kernels.dense(volume[:, part], dtype)) for part in parts])
    if not by_plane:
        ranges[..., 0], ranges[..., 1] = ranges[..., :1].min(1), ranges[..., 1:].max(1)
    return ranges[:, taps[0].cells[:, 0]]


def _fill(result: np.ndarray, source: np.ndarray, taps: Sequence[Taps], limits: np.ndarray | None) -> None:
    """A slab at a time, which bounds the kernel's scratch and the copy of a source that is not dense."""
    depth = len(taps[0])
    plane_bytes = source[0, 0].size * result.itemsize * max(source.shape[1] / depth, 1)
    for channels in slabs(len(source), plane_bytes * depth):
        for planes in slabs(depth, plane_bytes):
            along_d = taps[0][planes]
            x, y = kernels.dense(source[channels, along_d.span], result.dtype), result[channels, planes]
            own = [along_d.counted_from(along_d.span.start), *taps[1:]]
            if all(axis.count == 1 for axis in taps):
                kernels.take(x, [axis.cells for axis in own], y)
            else:
                kernels.resample(x, own, y, None if limits is None else limits[channels, planes])
