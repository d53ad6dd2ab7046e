"""Adding one window's prediction to those that overlap it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.resample import Triple, triple
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class WindowMean(Problem):
    """One step of a running weighted mean. `totals` are the weights so far; where zero, a mean is ignored.

    `place` holds the window's first cell on each axis, and then whether x is flipped along each. The window
    may overhang, and only the cells under it are written. The outputs may be the old ones' memory.
    """

    op: ClassVar[str] = "window_mean"

    channels: Extent
    patch: Triple
    size: Triple

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (
            Operand("x", (self.channels, *self.patch), "float32"),
            Operand("weights", self.patch, "float32"),
            Operand("place", (2, 3), "int32"),
            *(replace(each, name=f"old_{each.name}") for each in self.outputs),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (
            Operand("means", (self.channels, *self.size), "float32"),
            Operand("totals", self.size, "float32"),
        )

    @property
    def work(self) -> Extent:
        return 12 * self.inputs[0].nbytes

    @property
    def extents(self) -> tuple[Extent, ...]:
        return (self.channels, *self.patch, *self.size)

    def with_extents(self, extents: Sequence[Extent]) -> Self:
        return replace(self, channels=extents[0], patch=triple(extents[1:4]), size=triple(extents[4:]))
