"""Operators that treat all positions of a volume alike."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class Channelwise(Problem):
    """`layout` and `dtype` are those of x. Only the product of `size` matters to a kernel."""

    extent_fields: ClassVar[tuple[str, ...]] = ("batch", "size", "channels")

    batch: Extent
    channels: Extent
    size: tuple[Extent, Extent, Extent]
    _: KW_ONLY
    layout: str = "NCDHW"
    dtype: str = "float32"
    out_dtype: str = "float32"

    @property
    def positions(self) -> int:
        return math.prod(self.size)

    @property
    def x(self) -> Operand:
        return Operand("x", (self.batch, self.channels, *self.size), self.dtype, self.layout)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (self.x,)


@dataclass(frozen=True)
class ChannelSum(Channelwise):
    """The sum of x over the batch and the volume, which is a convolution's bias gradient."""

    op: ClassVar[str] = "channel_sum"

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("sum", (self.channels,), self.out_dtype),)


@dataclass(frozen=True)
class ItemSum(ChannelSum):
    """The sums of each item by itself, over `divisor`. In NDHWC that reduces the middle axis of any three.

    With `any_channels`, in NDHWC, one slower kernel serves every count of them.
    """

    op: ClassVar[str] = "item_sum"
    extent_fields = ("batch", "size", "channels", "divisor")

    divisor: Extent = 1
    any_channels: bool = False

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("sum", (self.batch, self.channels, 1, 1, 1), self.out_dtype, self.layout),)


@dataclass(frozen=True)
class Reorder(Channelwise):
    """A copy of x in another layout. The types are equal, or both floating-point."""

    op: ClassVar[str] = "reorder"

    out_layout: str

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", self.x.shape, self.out_dtype, self.out_layout),)


@dataclass(frozen=True)
class Lrn(Channelwise):
    """y[c] = x[c] * (bias + alpha * sum of x[j] ** 2 for c - before <= j <= c + after) ** -beta.

    alpha is not divided by the window's size. With `backward`, the gradient of x from grad_y. Each
    gradient has its tensor's type, and all operands share one layout.
    """

    op: ClassVar[str] = "lrn"

    before: int
    after: int
    alpha: float
    beta: float
    bias: float
    backward: bool = False

    @property
    def inputs(self) -> tuple[Operand, ...]:
        grad_y = Operand("grad_y", self.x.shape, self.out_dtype, self.layout)
        return (grad_y, self.x) if self.backward else (self.x,)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        name, dtype = ("grad_x", self.dtype) if self.backward else ("y", self.out_dtype)
        return (Operand(name, self.x.shape, dtype, self.layout),)
