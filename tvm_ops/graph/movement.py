"""Nodes that move cells."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_ops.graph.lowering import Lowering, Operator, Source, Unary
from tvm_ops.graph.network import CHANNELS_LAST, Fusion, Shape, Triple
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.copies import Pad
from tvm_ops.problem.fusion import Part
from tvm_ops.problem.resize import CENTRED, Resize
from tvm_ops.problem.rows import GatherRows
from tvm_ops.problem.sizes import Extent, exact_quotient, is_open, surely
from tvm_ops.runtime.program import Buffer

_MOST_PARTS = 32  # of one kernel, in which each is an argument and code of its own


@dataclass(frozen=True)
class Concatenation(Operator):
    """Of volumes, along their channels."""

    takes_any_type = True

    def shape(self, *parts: Shape) -> Shape:
        batch, _, *size = parts[0]
        if any(part[0] != batch or list(part[2:]) != size for part in parts):
            raise ValueError(f"volumes of shapes {parts} differ in more than their channels")
        return (batch, sum(part[1] for part in parts), *size)

    def sources(self, into: Lowering, fusion: Fusion) -> list[Source]:
        return [each for part in fusion.head.inputs for each in into.sources(part)]

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        node: Any = fusion.head
        parts = [into.volume(part, CHANNELS_LAST) for part in node.inputs]

        def joined(group: list[Buffer]) -> Buffer:
            channels = tuple(part.operand.shape[1] for part in group)
            return into.step(Concat(node.shape[0], channels, node.shape[2:], node.dtype), *group)[0]

        while len(parts) > _MOST_PARTS:
            parts = [joined(parts[at : at + _MOST_PARTS]) for at in range(0, len(parts), _MOST_PARTS)]
        return joined(parts)


@dataclass(frozen=True)
class Resampling(Unary):
    """To `size`. The other fields are those of Resize."""

    size: Triple
    mode: str = "linear"
    coordinates: str = "half_pixel"
    scales: tuple[float, float, float] = (0.0, 0.0, 0.0)
    single: bool = False
    onnx_runtime: bool = False
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False

    @property
    def takes_any_type(self) -> bool:  # type: ignore[override]
        return self.mode not in ("linear", "cubic")

    def shape(self, x: Shape) -> Shape:
        return (*x[:2], *self.size)

    def repeats(self, x: Shape) -> Any:
        """How often it repeats each cell on each axis, if that is all it does."""
        centred = self.mode.startswith("round") and self.coordinates in CENTRED
        if not centred and (
            self.mode != "floor" or self.coordinates not in ("asymmetric", "tf_half_pixel_for_nn")
        ):
            return None
        found = tuple(
            next((times for times in (1, 2, 4, 8) if out == cells * times and scale in (0, times)), 0)
            for cells, out, scale in zip(x[2:], self.size, self.scales, strict=True)
        )
        return found if all(found) else None

    def sources(self, into: Lowering, fusion: Fusion) -> list[Source]:
        (x,) = fusion.head.inputs
        repeats = self.repeats(into.nodes[x].shape)

        def upsampled(part: Any) -> Part:
            return replace(part, upsampling=tuple(map(operator.mul, part.upsampling, repeats)))

        return [each._replace(part=upsampled(each.part)) for each in into.sources(x)]

    def problem(self, x: Any) -> Resize:
        return Resize(
            x.shape[0], x.shape[1], x.shape[2:], self.size, self.mode, self.coordinates,
            scales=self.scales, single=self.single, onnx_runtime=self.onnx_runtime,
            cubic_coefficient=self.cubic_coefficient, exclude_outside=self.exclude_outside,
            layout=x.layout, dtype=x.dtype,
        )  # fmt: skip


@dataclass(frozen=True)
class Padding(Operator):
    """Of the spatial axes or of all five, in one of Pad's modes. A negative amount crops."""

    before: Shape
    after: Shape
    mode: str = "constant"
    value: float = 0.0
    takes_any_type = True

    @staticmethod
    def rolling(shifts: Sequence[Extent]) -> "Padding":
        """Each axis then starts at that cell, and wraps round."""
        return Padding(tuple(-each for each in shifts), tuple(shifts), "wrap")

    def shape(self, x: Shape) -> Shape:
        kept = len(x) - len(self.before)
        size = [sum(cells) for cells in zip(self.before, x[kept:], self.after, strict=True)]
        if any(surely(cells, 0) for cells in size):
            raise ValueError(
                f"padding of {self.before} and {self.after} leaves nothing of a volume of {x[2:]}"
            )
        return (*x[:kept], *size)

    @property
    def is_empty(self) -> bool:
        return all(not is_open(n) and n == 0 for n in (*self.before, *self.after))

    @property
    def adds_zeros(self) -> bool:
        amounts = (*self.before, *self.after)
        zeros = (self.mode, self.value, len(self.before)) == ("constant", 0, 3)
        return zeros and all(not is_open(n) and n >= 0 for n in amounts)

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        return self.padded(into, into.volume(fusion.head.inputs[0]))

    def padded(self, into: Lowering, x: Buffer) -> Buffer:
        shapes = (x.operand.shape, self.shape(x.operand.shape), (0, 0, *self.before)[-5:])
        size, out, before = (replace(x.operand, shape=shape).memory_shape for shape in shapes)
        (written,) = into.step(Pad(size, out, before, self.mode, self.value, x.operand.dtype), x)
        written.operand = replace(written.operand, shape=shapes[1], layout=x.operand.layout)
        return written


@dataclass(frozen=True)
class Reshaping(Operator):
    """The memory of a volume in `layout`, as one of shape `result` with channels last. It has no kernel."""

    result: Shape
    layout: str
    changes_layout = True

    def shape(self, x: Shape) -> Shape:
        return self.result

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0], self.layout, fusion.head.dtype)
        return into.viewed(x, self.result, into.layout(fusion.result, CHANNELS_LAST))


@dataclass(frozen=True, eq=False)
class RowSelection(Operator):
    """With channels last, the result is the channels of each of these positions in turn, or zeros for -1.

    They count within each of `items` equal parts of the source.
    """

    result: Shape
    rows: np.ndarray
    items: Extent = 1
    changes_layout = True

    def shape(self, x: Shape) -> Shape:
        return self.result

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0], CHANNELS_LAST, fusion.head.dtype)
        batch, channels, *size = x.operand.shape
        positions = exact_quotient(batch * math.prod(size), self.items)
        problem = GatherRows(self.items, len(self.rows), positions, channels, fusion.head.dtype)
        (written,) = into.step(problem, x, into.table(len(self.rows), "int32", self.rows.view))
        return into.as_result(written, fusion, CHANNELS_LAST)
