"""Operators that move values without looking at them. Arrays are in plain C order, of any rank."""

from dataclasses import dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent

PAD_MODES = ("constant", "edge", "reflect", "wrap")


@dataclass(frozen=True)
class StridedCopy(Problem):
    """y[i, j...] = x[start + i * strides[0] + j * strides[1]...], where x is a run of `elements`.

    A stride may be zero or negative, so this transposes, slices, flips, expands and tiles. The caller sees to
    it that every such cell lies in x.
    """

    op: ClassVar[str] = "strided_copy"
    extent_fields = ("shape", "strides", "start", "elements")

    elements: Extent
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    start: Extent = 0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if not self.shape or len(self.shape) != len(self.strides):
            raise ValueError("a copy has at least one axis, and a stride for each")

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("x", (self.elements,), self.dtype),)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", self.shape, self.dtype),)

    @property
    def volume(self) -> Extent:
        return self.outputs[0].elements

    @property
    def nbytes(self) -> int:
        return 2 * self.outputs[0].nbytes


@dataclass(frozen=True)
class Pad(Problem):
    """y[i, j...] = x[i - before[0], j - before[1]...], and beyond x's edges as NumPy pads in that mode.

    `before` may be negative and `out` smaller than `shape`, which crops.
    """

    op: ClassVar[str] = "pad"
    extent_fields = ("shape", "out", "before")

    shape: tuple[Extent, ...]
    out: tuple[Extent, ...]
    before: tuple[Extent, ...]
    mode: str = "constant"
    value: float = 0.0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.mode not in PAD_MODES:
            raise ValueError(f"{self.mode!r:.40} is not one of {', '.join(PAD_MODES)}")
        if not 0 < len(self.shape) == len(self.out) == len(self.before):
            raise ValueError("shape, out and before must be of one rank, which is at least 1")

    @property
    def changed_axes(self) -> int:
        """How many axes there are up to the last that is padded or cropped."""
        axes = enumerate(zip(self.shape, self.out, self.before, strict=True), 1)
        return max((count for count, (size, out, before) in axes if (size, 0) != (out, before)), default=0)

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("x", self.shape, self.dtype),)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", self.out, self.dtype),)

    @property
    def volume(self) -> Extent:
        return self.outputs[0].elements
