"""What the layers that take a batch of volumes have in common."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from tvm_ops.problem import arguments
from tvm_ops.problem.arguments import FLOATS
from tvm_ops.problem.base import CHANNEL_BLOCKS
from tvm_ops.problem.sizes import argument, round_up
from tvm_ops.workloads.layer import Layer


def in_every_rank(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}{rank}d" for name in names for rank in (1, 2, 3))


@dataclass(frozen=True, kw_only=True)
class VolumeLayer(Layer):
    """A layer whose input is a batch of volumes. `layout` is their order in memory."""

    batch: int = 1
    in_channels: int
    size: Any
    dtype: str = "float32"
    out_dtype: Any = None
    layout: str = "NCDHW"

    def normalise(self) -> None:
        self.parse("batch", arguments.integer)
        self.parse("in_channels", arguments.integer)
        self.parse("size", arguments.per_axis, self.rank, 1, arguments.MAX_EXTENT)
        self.parse("layout", arguments.layout_of, self.rank)
        self.normalise_types()

    def normalise_types(self) -> None:
        self.parse("dtype", arguments.dtype_of, FLOATS)
        self.parse("out_dtype", arguments.dtype_of, FLOATS)
        arguments.check_mixable(dtype=self.dtype, out_dtype=self.result_dtype)

    def at_any_size(self) -> Self:
        """With the arguments 0, 1... in place of the batch and the sizes. No check would pass those."""
        layer = copy.copy(self)
        layer.assign("batch", argument(0, self.batch))
        layer.assign("size", tuple(argument(slot, edge) for slot, edge in enumerate(self.size, 1)))
        return layer

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or self.dtype

    @property
    def stored_channels(self) -> int:
        """With no weight to tell otherwise, a blocked array's fill lanes count as channels."""
        return round_up(self.in_channels, CHANNEL_BLOCKS.get(self.layout, 1))


@dataclass(frozen=True, kw_only=True)
class WindowLayer(VolumeLayer):
    kernel: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1

    def normalise(self) -> None:
        super().normalise()
        self.parse("kernel", arguments.per_axis, self.rank)
        self.parse("stride", arguments.per_axis, self.rank)
        self.parse("dilation", arguments.per_axis, self.rank, 1, arguments.MAX_STEP)
        self.assign("padding", arguments.padding_of(self.padding, self.rank))
