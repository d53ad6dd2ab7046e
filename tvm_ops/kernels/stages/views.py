"""Reads and writes an operand through its layout's index map and its storage type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Stage, memory
from tvm_ops.kernels.stages.magnitudes import bits_type
from tvm_ops.kernels.stages.markers import TO_BFLOAT16, Expr, all_of, dtype_of, index, lowered, put
from tvm_ops.problem.base import ITEM_BYTES, Operand
from tvm_ops.problem.strides import Strided

_INTEGER_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int32": (-(2**31), 2**31 - 1)}


def flat(operand: Operand) -> Stage:
    """The operand's memory. bfloat16 is held as its bits."""
    dtype = "uint16" if operand.dtype == "bfloat16" else operand.dtype
    return memory(operand.name, {"offset": operand.elements}, dtype)


def decode(stored: Expr, dtype: str, to: str) -> Expr:
    if dtype == "bfloat16":
        stored = tirx.reinterpret("float32", stored.astype("uint32") << 16)
    return stored.astype(to)


def encode(value: Expr, dtype: str) -> Expr:
    """Rounds to nearest even. Integers saturate."""
    given = dtype_of(value)
    if dtype == "bfloat16":
        return tirx.call_pure_extern("uint16", TO_BFLOAT16, value.astype("float32"))
    if dtype in _INTEGER_RANGES and given != dtype:
        low, high = _INTEGER_RANGES[dtype]
        if given.startswith("float"):
            value = tirx.nearbyint(value.astype("float64") if dtype == "int32" else value)
        limits = [tirx.const(limit, dtype_of(value)) for limit in (low, high)]
        return tirx.min(tirx.max(value, limits[0]), limits[1]).astype("int32").astype(dtype)
    return value.astype(dtype)


class Box(NamedTuple):
    """`start` gives the (n, c, d, h, w) of the row at the axes `cell_n`, `cell_d` and `cell_h`."""

    extents: Sequence[int]
    start: Callable[[At], Sequence[Expr]]


@dataclass(frozen=True)
class View:
    """A volume in memory, addressed as (n, c, d, h, w) whatever its layout."""

    memory: Stage
    dtype: str
    strided: Strided
    interleaved: ClassVar[bool] = False  # whether its channels take turns along the spatial axes

    @staticmethod
    def of(operand: Operand, strided: Strided | None = None) -> "View":
        return View(flat(operand), operand.dtype, strided or Strided.of(operand))

    @property
    def whole(self) -> "View":
        """The volume as the problem has it, if this one is interleaved."""
        return self

    def behind(self, box: Box) -> list[tuple["View", Box]]:
        """The arrays that hold a box's cells, each with the box that they take up there."""
        return [(self, box)]

    def holders(self, at: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        """The cells of memory that may hold a cell, each with whether it does."""
        return [(self.cell(at), True)]

    def holder(self, offset: Expr) -> Expr:
        """The cell of memory that holds the element at an offset."""
        return self.memory(offset=offset)

    def cell(self, at: Sequence[Expr]) -> Expr:
        return self.memory(offset=self.strided.offset(at, lowered))

    def stored(self, at: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The cell, and whether it is in the volume."""
        return self.cell(at), self.inside(at)

    def read(self, at: Sequence[Expr], dtype: str, valid: Expr = True, fill: float = 0) -> Expr:
        """The value as `dtype`, or `fill` where `valid` fails. Memory is not touched there."""
        value = decode(self.cell(at), self.dtype, dtype)
        return value if valid is True else te.if_then_else(valid, value, tirx.const(fill, dtype))

    def read_in_row(self, at: Sequence[Expr], dtype: str) -> Expr:
        """A float, or zero outside the volume, for a loop that reads the same few cells of many rows.

        It branches only on the row. Along W it reads the nearest cell and masks that, which is hoisted.
        """
        (*row, w), last, bits = at, index(self.strided.shape[4] - 1), bits_type(dtype)
        nearest = tirx.max(tirx.min(w, last), index(0))
        value = tirx.reinterpret(bits, decode(self.cell((*row, nearest)), self.dtype, dtype))
        # Under a `Select`, the simplifier would drop the clamp.
        masked = tirx.reinterpret(dtype, value & -all_of(w >= 0, w <= last).astype(bits))
        return te.if_then_else(self.inside(row), masked, tirx.const(0, dtype))

    def write(self, at: Sequence[Expr], value: Expr, valid: Expr = True, streamed: Expr = False) -> Expr:
        """The body of a result stage; see `put`."""
        return put(self.cell(at), encode(value, self.dtype), valid, streamed)

    def inside(self, at: Sequence[Expr]) -> Expr:
        """Whether `at` is in the volume. The compiler drops the comparisons that loop bounds settle."""
        bounds = zip(at, self.strided.shape[: len(at)], strict=True)
        return all_of(*(test for i, extent in bounds for test in (i >= 0, i < lowered(extent))))


@dataclass(frozen=True)
class JoinedView(View):
    """Channels last, where `size` neighbouring channels are loaded as one integer.

    A vector of words is then one load, where each of their parts would be a load with a stride.
    """

    size: int

    @staticmethod
    def joining(operand: Operand, strided: Strided, size: int) -> "JoinedView":
        dtype = f"uint{8 * ITEM_BYTES[operand.dtype] * size}"
        cells = memory(operand.name, {"offset": operand.elements // size}, dtype)
        return JoinedView(cells, operand.dtype, strided, size)

    def holder(self, offset: Expr) -> Expr:
        return self.memory(offset=offset // self.size)

    def cell(self, at: Sequence[Expr]) -> Expr:
        """All the channels of the word that `at` lies in."""
        n, channel, *cell = at
        steps = zip((n, *cell), (self.strided.strides[0], *self.strided.strides[2:]), strict=True)
        first = sum(place * lowered(stride // self.size) for place, stride in steps)
        return self.memory(offset=first + channel // self.size)
