"""Adding one window's prediction to those that overlap it."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.resample import Triple
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class WindowMean(Problem):
    """One step of a running weighted mean. `totals` are the weights so far; where zero, a mean is ignored.

    `place` holds the window's first cell on each axis, and then whether x is flipped along each. The window
    may overhang, and only the cells under it are written. The outputs may be the old ones' memory.
    """

    op: ClassVar[str] = "window_mean"
    extent_fields = ("channels", "patch", "size")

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
