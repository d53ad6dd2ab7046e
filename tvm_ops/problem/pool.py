"""Pooling over sliding and adaptive windows, and its gradients."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Literal, Self

from tvm_ops.problem.base import Axis, Operand, Problem, axis_extents, resized
from tvm_ops.problem.sizes import Extent

Kind = Literal["max", "avg", "lp"]
Triple = tuple[Extent, Extent, Extent]


@dataclass(frozen=True)
class Pooling(Problem):
    """Reduces windows of x to y, or with `backward` spreads grad_y over grad_x.

    All operands share one layout. x_dtype is also grad_x's type, and y_dtype is grad_y's.

    A maximum is the first of ties, or the last NaN. With `indices`, a forward pass also writes its
    flat position in the volume (D, H, W), and a backward pass reads that instead of x. A window that
    holds only padding gives 0, or -inf with index -1, and passes no gradient.
    """

    kind: Kind
    batch: Extent
    channels: Extent
    _: KW_ONLY
    backward: bool = False
    indices: bool = False
    layout: str = "NCDHW"
    x_dtype: str = "float32"
    y_dtype: str = "float32"

    @property
    @abstractmethod
    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The volumes of x and of y."""

    @property
    def x(self) -> Operand:
        return self._operand("x", 0, self.x_dtype)

    @property
    def y(self) -> Operand:
        return self._operand("y", 1, self.y_dtype)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        if not self.backward:
            return (self.x,)
        grad_y = self._operand("grad_y", 1, self.y_dtype)
        if self.kind == "avg":
            return (grad_y,)
        return (grad_y, self._operand("indices", 1, "int64") if self.indices else self.x)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        if self.backward:
            return (self._operand("grad_x", 0, self.x_dtype),)
        return (self.y, self._operand("indices", 1, "int64")) if self.indices else (self.y,)

    def _operand(self, name: str, side: int, dtype: str) -> Operand:
        return Operand(name, (self.batch, self.channels, *self.sizes[side]), dtype, self.layout)


@dataclass(frozen=True)
class Pool(Pooling):
    """Pooling over sliding windows. 1D and 2D problems have leading unit axes.

    "avg" divides by `divisor` if there is one, else by the taps that fall inside x. If
    `counted_after` gives each axis's trailing padding, taps in the padding count too, though not
    those past it. "lp" is (sum of |x| ** power) ** (1 / power), with no gradient where that or x is 0.
    """

    op: ClassVar[str] = "pool"

    axes: tuple[Axis, Axis, Axis]
    divisor: int | None = None
    counted_after: Triple | None = None
    power: float | None = None

    @property
    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(axis.size for axis in self.axes), tuple(axis.out for axis in self.axes)

    @property
    def volume(self) -> Extent:
        return self.batch * math.prod(self.sizes[1])

    @property
    def extents(self) -> tuple[Extent, ...]:
        return (self.batch, *axis_extents(self.axes), self.channels)

    def with_extents(self, extents: Sequence[Extent]) -> Self:
        """Those in stored bundles lack the channels."""
        channels = extents[7] if extents[7:] else self.channels
        return replace(self, batch=extents[0], channels=channels, axes=resized(self.axes, extents[1:7]))


@dataclass(frozen=True)
class AdaptivePool(Pooling):
    """The "max" or "avg" over cells floor(o * size / out) up to ceil((o + 1) * size / out) of each axis."""

    op: ClassVar[str] = "adaptive_pool"
    extent_fields = ("batch", "size", "out")

    size: Triple
    out: Triple

    @property
    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.size, self.out
