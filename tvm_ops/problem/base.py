"""What every problem has in common: operands, a JSON form and a measure of its work."""

import dataclasses
import importlib
import math
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tvm_ops.problem.sizes import Extent, assumptions, ceil_div, evaluator, surely

ITEM_BYTES = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2,
    "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint64": 8, "uint32": 4, "uint16": 2, "uint8": 1,
}  # fmt: skip
INTEGERS = tuple(name for name in ITEM_BYTES if "int" in name)
CHANNEL_BLOCKS = {"NCDHW8c": 8, "NCDHW16c": 16}
LAYOUTS = ("NCDHW", "NDHWC", *CHANNEL_BLOCKS)


@dataclass(frozen=True)
class Axis:
    """A sliding window on one axis: tap t of position o covers cell o * stride + t * dilation - before.

    Cells outside range(size) are padding. `before` may be negative, which skips leading cells.
    """

    size: Extent = 1
    out: Extent = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        """Cells from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    def span(self, positions: Extent) -> Extent:
        """Cells under that many consecutive windows."""
        return (positions - 1) * self.stride + self.reach

    @property
    def padded(self) -> bool:
        return self.before > 0 or not surely(self.span(self.out) - self.before, self.size)


@dataclass(frozen=True)
class Operand:
    """One dense array that a kernel reads or writes, aligned to its element at least.

    `shape` is logical: NCDHW for a volume, OIDHW for a weight. `layout` is its order in memory:
    one of LAYOUTS, a permutation of "OIDHW", or "" for plain C order. A kernel neither reads nor
    writes the lanes that fill up the last block of a blocked layout.
    """

    name: str
    shape: tuple[Extent, ...]
    dtype: str
    layout: str = ""

    @property
    def memory_shape(self) -> tuple[int, ...]:
        if block := CHANNEL_BLOCKS.get(self.layout):
            batch, channels, *size = self.shape
            return (batch, ceil_div(channels, block), *size, block)
        if not self.layout:
            return self.shape
        letters = "OIDHW" if "O" in self.layout else "NCDHW"
        return tuple(self.shape[letters.index(letter)] for letter in self.layout)

    @property
    def is_one_cell(self) -> bool:
        return self.layout in ("NCDHW", "NDHWC") and self.shape[2:] == (1, 1, 1)

    @property
    def elements(self) -> int:
        return math.prod(self.memory_shape)

    @property
    def nbytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Problem(ABC):
    """All that a kernel's code depends on, apart from its plan and machine. No extent is zero.

    Fields hold JSON scalars, tuples of them, or a tuple of Axis named `axes`. Their names are part of
    the stored formats: add fields with defaults, and never rename one.
    """

    op: ClassVar[str]
    extent_fields: ClassVar[tuple[str, ...]]  # those that hold `extents`, in the order that kernels read
    by_op: ClassVar[dict[str, type["Problem"]]] = {}

    def __init_subclass__(cls) -> None:
        if "op" in vars(cls):
            Problem.by_op[cls.op] = cls

    @property
    @abstractmethod
    def inputs(self) -> tuple[Operand, ...]:
        """In the order that the kernel takes them. One named "weight" is passed in its packed form."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[Operand, ...]:
        """In the order that the kernel takes them, after the inputs."""

    @property
    def extents(self) -> tuple[Extent, ...]:
        """Those that a kernel may leave open and take as arguments, the batch first."""
        found: tuple[Extent, ...] = ()
        for name in self.extent_fields:
            value = getattr(self, name)
            found += value if isinstance(value, tuple) else (value,)
        return found

    def with_extents(self, extents: Sequence[Extent]) -> Self:
        """The same layer on other sizes."""
        if len(extents) != len(self.extents):
            raise ValueError(f"this {self.op} has {len(self.extents)} extents, not {len(extents)}")
        given, fields = iter(extents), {name: getattr(self, name) for name in self.extent_fields}
        for name, old in fields.items():
            fields[name] = tuple(next(given) for _ in old) if isinstance(old, tuple) else next(given)
        return dataclasses.replace(self, **fields)

    @property
    def volume(self) -> Extent:
        """The positions of the whole batch, which the classes of a layer go by."""
        return math.prod(self.extents[:4])

    def conditions(self, extents: Sequence[Extent]) -> list[Extent]:
        """What must not be negative, for a call with these extents to belong to this open problem."""
        value, found = evaluator(extents), []
        for own, given in zip(self.extents, extents, strict=True):
            found += [value(own) - given, given - value(own), *map(value, assumptions(own))]
        return found

    def holds(self, problem: "Problem") -> bool:
        """Whether a kernel for this problem, open or not, computes that one."""
        if type(problem) is not type(self) or len(problem.extents) != len(self.extents):
            return False
        sized = self.with_extents(problem.extents)
        # A call on a single cell may name the other plain layout, which is the same in memory.
        layouts = {name: value for name, value in vars(problem).items() if name.endswith("layout")}
        pairs = zip((*sized.inputs, *sized.outputs), (*problem.inputs, *problem.outputs), strict=True)
        return (
            dataclasses.replace(sized, **layouts) == problem
            and all(
                own.layout == other.layout or (own.is_one_cell and other.is_one_cell) for own, other in pairs
            )
            and min(self.conditions(problem.extents)) >= 0
        )

    @property
    def flops(self) -> int:
        """Arithmetic by the direct definition, or zero for an operator that memory bounds."""
        return 0

    @property
    def nbytes(self) -> int:
        return sum(operand.nbytes for operand in (*self.inputs, *self.outputs))

    @property
    def work(self) -> Extent:
        """In operations, with a byte counted as four."""
        return self.flops + 4 * self.nbytes

    def to_json(self) -> dict[str, Any]:
        """Fields at their defaults are left out, and each axis property becomes one list."""
        found: dict[str, Any] = {"op": self.op}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "axes":
                names = [part.name for part in dataclasses.fields(value[0])]
                found["axes"] = {name: [getattr(axis, name) for axis in value] for name in names}
            elif value != field.default:
                found[field.name] = list(value) if isinstance(value, tuple) else value
        return found

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Problem":
        """The inverse of to_json. Raises KeyError, TypeError or ValueError on anything else."""
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
        }
        if "axes" in values:
            columns = dict(values["axes"])
            rows = zip(*columns.values(), strict=True)
            values["axes"] = tuple(Axis(**dict(zip(columns, row, strict=True))) for row in rows)
        if values["op"] not in Problem.by_op:  # a process imports only the kinds that it has met
            for module in pkgutil.iter_modules([os.path.dirname(__file__)]):
                importlib.import_module(f"{__package__}.{module.name}")
        return Problem.by_op[values.pop("op")].from_fields(values)

    @classmethod
    def from_fields(cls, values: dict[str, Any]) -> Self:
        return cls(**values)


def axis_extents(axes: Sequence[Axis]) -> tuple[Extent, ...]:
    return (*(axis.size for axis in axes), *(axis.out for axis in axes))


def resized(axes: Sequence[Axis], extents: Sequence[Extent]) -> Any:
    """The inverse of axis_extents."""
    return tuple(
        Axis(size, out, axis.kernel, axis.stride, axis.dilation, axis.before)
        for axis, size, out in zip(axes, extents[:3], extents[3:], strict=True)
    )
