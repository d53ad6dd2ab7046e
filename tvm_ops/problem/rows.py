"""Reading and writing whole rows by their indices."""

from dataclasses import dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class GatherRows(Problem):
    """y[n, i, :] = x[n, indices[i], :], for `count` indices into `rows` rows of `width` elements.

    An index that is negative or past the last row gives zeros, so indices may be anyone's data.
    """

    op: ClassVar[str] = "gather_rows"
    extent_fields = ("batch", "count", "rows", "width")

    batch: Extent
    count: Extent
    rows: Extent
    width: Extent
    dtype: str = "float32"

    @property
    def inputs(self) -> tuple[Operand, ...]:
        x = Operand("x", (self.batch, self.rows, self.width), self.dtype)
        return (x, Operand("indices", (self.count,), "int32"))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.batch, self.count, self.width), self.dtype),)

    @property
    def volume(self) -> Extent:
        return self.batch * self.count

    @property
    def nbytes(self) -> int:
        return 2 * self.outputs[0].nbytes + self.inputs[1].nbytes


REDUCTIONS = ("none", "add", "mul", "max", "min")


@dataclass(frozen=True)
class ScatterRows(Problem):
    """y = x, and then y[indices[i], :] = updates[i, :] for each i in turn. With `zeros` there is no x.

    A `reduction` combines each update with what the row holds. An index that is negative or past the last row
    is skipped, so indices may be anyone's data.
    """

    op: ClassVar[str] = "scatter_rows"
    extent_fields = ("count", "rows", "width")

    count: Extent
    rows: Extent
    width: Extent
    reduction: str = "none"
    zeros: bool = False
    dtype: str = "float32"
    index_dtype: str = "int64"

    def __post_init__(self) -> None:
        if self.reduction not in REDUCTIONS:
            raise ValueError(f"{self.reduction!r:.40} is not one of {', '.join(REDUCTIONS)}")

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (
            Operand("indices", (self.count,), self.index_dtype),
            Operand("updates", (self.count, self.width), self.dtype),
            *[Operand("x", (self.rows, self.width), self.dtype)] * (not self.zeros),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.rows, self.width), self.dtype),)

    @property
    def volume(self) -> Extent:
        return self.count
