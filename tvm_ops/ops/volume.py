"""Reads a batch of volumes from an array's shape and strides."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_ops.problem.arguments import FLOATS, axis_letters, layout_of
from tvm_ops.problem.base import CHANNEL_BLOCKS
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.runtime.arrays import Form, is_dense


@dataclass(frozen=True)
class Volume:
    """`layout` is what the array's axes mean, and `order` is how they lie in memory."""

    batch: int
    channels: int
    size: tuple[int, ...]
    dtype: str
    layout: str
    order: str

    @staticmethod
    def of_shape(name: str, shape: tuple[int, ...], dtype: str, rank: int, layout: Any) -> "Volume":
        """All the lanes of a blocked layout count as channels."""
        layout = layout_of("layout", layout, rank)
        block = CHANNEL_BLOCKS.get(layout)
        spelled = layout.replace("DHW", axis_letters(rank))
        if len(shape) != rank + 2 + bool(block) or (block and shape[-1] != block):
            expected = f"{rank + 3} axes, the last of size {block}" if block else f"{rank + 2} axes"
            raise ValueError(f"{name} has shape {shape}; expected {expected}, for layout {spelled}")
        if 0 in shape[1:]:
            raise ValueError(f"{name} has shape {shape}; only the batch may be empty")
        if layout == "NDHWC":
            return Volume(shape[0], shape[-1], shape[1:-1], dtype, layout, layout)
        return Volume(shape[0], shape[1] * (block or 1), shape[2 : 2 + rank], dtype, layout, layout)

    @staticmethod
    def of(name: str, array: np.ndarray, rank: int, layout: Any) -> "Volume":
        volume = Volume.of_shape(name, array.shape, array.dtype.name, rank, layout)
        return (
            replace(volume, order="NDHWC") if volume.layout == "NCDHW" and _channels_last(array) else volume
        )

    @staticmethod
    def of_floats(name: str, array: np.ndarray, rank: int, layout: Any) -> "Volume":
        if array.dtype.name not in FLOATS:
            raise TypeError(f"{name} has type {array.dtype}; expected one of {', '.join(FLOATS)}")
        return Volume.of(name, array, rank, layout)

    @property
    def form(self) -> Form:
        if block := CHANNEL_BLOCKS.get(self.layout):
            shape = (self.batch, ceil_div(self.channels, block), *self.size, block)
            return Form(shape, self.dtype, fill_lanes=-self.channels % block)
        if self.layout == "NDHWC":
            return Form((self.batch, *self.size, self.channels), self.dtype)
        order = _channels_last_order(len(self.size) + 2) if self.order == "NDHWC" else None
        return Form((self.batch, self.channels, *self.size), self.dtype, order)

    @property
    def fields(self) -> dict[str, Any]:
        """Those of a layer with this input. An empty batch is checked as a batch of one."""
        shape = {"batch": self.batch or 1, "in_channels": self.channels, "size": self.size}
        return {**shape, "dtype": self.dtype, "layout": self.order}

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self.form.shape:
            raise ValueError(f"{name} has shape {shape}; expected {self.form.shape}")

    def ordered_like(self, array: np.ndarray | None) -> "Volume":
        """In that array's memory order, if it has this shape and is dense in one of the two."""
        if array is None or self.layout != "NCDHW" or array.shape != self.form.shape:
            return self
        if _channels_last(array):
            return replace(self, order="NDHWC")
        return replace(self, order="NCDHW") if array.flags.c_contiguous else self


def _channels_last_order(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def _channels_last(array: np.ndarray) -> bool:
    if not is_dense(array, _channels_last_order(array.ndim)):
        return False
    if not array.flags.c_contiguous:
        return True
    # With one channel or one voxel both orders hold. The strides still tell which was meant.
    item, channels = array.itemsize, array.shape[1]
    return max(array.shape[1:]) > 1 and array.strides[1] == item and array.strides[-1] == channels * item
