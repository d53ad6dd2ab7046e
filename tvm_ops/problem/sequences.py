"""Operators in which each value follows from the one before it."""

from dataclasses import dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class Arange(Problem):
    """y[i] = start + i * step. It is how a size becomes a value."""

    op: ClassVar[str] = "arange"
    extent_fields = ("count", "start", "step")

    count: Extent
    start: Extent = 0
    step: Extent = 1

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return ()

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.count,), "int64"),)

    @property
    def volume(self) -> Extent:
        return self.count


@dataclass(frozen=True)
class Accumulate(Problem):
    """Combines the `count` rows of each item in order, by a formula's "add", "mul", "min" or "max".

    Each step is in `dtype`. If it is `cumulative`, y has a row for each step, and else only the last.
    """

    op: ClassVar[str] = "accumulate"
    extent_fields = ("batch", "count", "width")

    batch: Extent
    count: Extent
    width: Extent
    operator: str = "add"
    cumulative: bool = False
    reverse: bool = False  # from the last row to the first
    dtype: str = "float32"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (Operand("x", (self.batch, self.count, self.width), self.dtype),)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.batch, self.count if self.cumulative else 1, self.width), self.dtype),)

    @property
    def volume(self) -> Extent:
        return self.batch * self.count
