"""Resampling by tables, which the caller makes: for each cell of an axis of y, the cells of x that it reads.

Tables are data, so one kernel serves every order and scale, any box of a result, and an x that is a ring
buffer. Their cells must lie within x.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent

Triple = tuple[Extent, Extent, Extent]


@dataclass(frozen=True)
class Tabulated(Problem):
    """x is (channels, *size), and the result's cells are `out`."""

    extent_fields: ClassVar[tuple[str, ...]] = ("channels", "out", "size")

    channels: Extent
    size: Triple
    out: Triple

    def _x(self, dtype: str) -> Operand:
        return Operand("x", (self.channels, *self.size), dtype)

    def _y(self, dtype: str) -> Operand:
        return Operand("y", (self.channels, *self.out), dtype)

    def _tables(self, taps: Sequence[Extent], dtype: str) -> list[Operand]:
        return [
            Operand(f"{name}_{axis}", (out, count), kind)
            for axis, out, count in zip("dhw", self.out, taps, strict=True)
            for name, kind in (("cells", "int32"), ("weights", dtype))
        ]


@dataclass(frozen=True)
class Take(Tabulated):
    """y[c, d, h, w] = x[c, cells_d[d], cells_h[h], cells_w[w]], or zero where one of those is -1."""

    op: ClassVar[str] = "take"

    dtype: str = "float32"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        pairs = zip("dhw", self.out, strict=True)
        return (self._x(self.dtype), *(Operand(f"cells_{axis}", (out,), "int32") for axis, out in pairs))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self._y(self.dtype),)


@dataclass(frozen=True)
class Resample(Tabulated):
    """A weighted sum of `taps` cells along D, then H, then W, clipped to the `limits` of its plane of y."""

    op: ClassVar[str] = "resample"
    extent_fields = ("channels", "out", "size", "taps")

    taps: Triple
    dtype: str = "float32"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        limits = Operand("limits", (self.channels, self.out[0], 2), self.dtype)
        return (self._x(self.dtype), *self._tables(self.taps, self.dtype), limits)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self._y(self.dtype),)


@dataclass(frozen=True)
class ResampleLabels(Tabulated):
    """Resamples float32 logits with two taps on each axis, and gives each cell one of the channels' `labels`.

    It is that of the first largest logit, NaN being the largest. With `regions` it is that of the last
    positive one, or else zero.
    """

    op: ClassVar[str] = "resample_labels"

    regions: bool = False
    dtype: str = "uint8"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        labels = Operand("labels", (self.channels,), "int32")
        return (self._x("float32"), *self._tables((2, 2, 2), "float32"), labels)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", self.out, self.dtype),)


@dataclass(frozen=True)
class MinMax(Problem):
    """The least and the largest value of each row, leaving out NaN. A row of NaN gives (inf, -inf)."""

    op: ClassVar[str] = "min_max"
    extent_fields = ("rows", "cells")

    rows: Extent
    cells: Extent
    dtype: str = "float32"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("x", (self.rows, self.cells), self.dtype),)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.rows, 2), self.dtype),)


def triple(extents: Sequence[Extent]) -> Triple:
    depth, height, width = extents
    return depth, height, width
