"""A convolution's source as its prologue makes it, with no copy."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import te, tirx

from tvm_ops.kernels.conv.geometry import Geometry
from tvm_ops.kernels.conv.phases import view_of
from tvm_ops.kernels.stages.activations import activated
from tvm_ops.kernels.stages.axes import At, Stage, Task, memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, lowered, put, quotient
from tvm_ops.kernels.stages.views import Box, View, flat
from tvm_ops.problem.base import Operand
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.fusion import Normalization, Part
from tvm_ops.problem.sizes import Extent, ceil_div


@dataclass(frozen=True)
class SourceArray:
    """`affine` holds the scale and the shift of each item's channels."""

    part: Part
    view: View
    affine: Stage | None

    def offset(self, at: Sequence[Expr]) -> Expr:
        return self.view.strided.offset(
            (*at[:2], *map(operator.floordiv, at[2:], self.part.upsampling)), lowered
        )

    def stored(self, at: Sequence[Expr]) -> Expr:
        return self.view.holder(self.offset(at))

    def cell(self, at: Sequence[Expr]) -> Expr:
        return self.finished(self.stored(at), *at[:2])

    def finished(self, value: Expr, n: Expr, channel: Expr, valid: Expr = True) -> Expr:
        """A stored value, normalised and activated. The channel need exist only where it is `valid`."""
        if self.affine:
            terms = (self.affine(item=n, term=term, channel=channel) for term in (0, 1))
            zero = tirx.const(0, "float32")
            scale, shift = (term if valid is True else te.if_then_else(valid, term, zero) for term in terms)
            value = value * scale + shift
        return activated(value, self.part.activation)

    def shrunk(self, box: Box) -> Box:
        """What a box of the upsampled volume takes up in the array."""
        factors = self.part.upsampling

        def start(at: At) -> Sequence[Expr]:
            n, c, *cell = box.start(at.moved(cell_d=at.cell_d * factors[0], cell_h=at.cell_h * factors[1]))
            return (n, c, *map(operator.floordiv, cell, factors))

        cells = (ceil_div(cells - 1, by) + 1 for cells, by in zip(box.extents[2:], factors, strict=True))
        return Box((*box.extents[:2], *cells), start)


@dataclass(frozen=True)
class _Joined(View):
    parts: Sequence[SourceArray]

    def behind(self, box: Box) -> list[tuple[View, Box]]:
        return [(array.view, array.shrunk(box)) for array in self.parts]

    def holders(self, at: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        (n, channel, *cells), found = at, []
        for array in self.parts:
            inside = all_of(channel >= 0, channel < lowered(array.part.channels)) if self.parts[1:] else True
            found.append((array.stored((n, channel, *cells)), inside))
            channel = channel - lowered(array.part.channels)
        return found

    def cell(self, at: Sequence[Expr]) -> Expr:
        """Where a part's channels are whole vectors, the simplifier makes the choice once for all lanes."""
        (n, channel, *cells), value, start = at, None, 0
        for array in self.parts:
            own = array.cell((n, channel - lowered(start), *cells))
            value = own if value is None else te.if_then_else(channel < lowered(start), value, own)
            start += array.part.channels
        return value


def arrays_of(view: View) -> Sequence[SourceArray]:
    """Those that a source joins. A plain one is its only array."""
    return view.parts if isinstance(view, _Joined) else [SourceArray(Part(view.strided.shape[1]), view, None)]


def source_of(problem: Conv, geometry: Geometry) -> tuple[View, list[Launch]]:
    """The source, and any launch that must come before it is read."""
    if not problem.prologue.parts:
        return view_of(problem.source, geometry), []
    arrays, tables, strided = [], [], geometry.source
    for part, (operand, *given) in zip(problem.prologue.parts, problem.part_operands, strict=True):
        size = (cells // by for cells, by in zip(strided.shape[2:], part.upsampling, strict=True))
        view = View.of(replace(operand, shape=(problem.batch, part.channels, *size)))
        affine = None
        if part.normalization:
            affine = memory(
                f"{operand.name}_affine",
                {"item": problem.batch, "term": 2, "channel": part.channels},
                "float32",
            )
            tables.append(_tabulated(affine, part.normalization, part.channels, given))
        arrays.append(SourceArray(part, view, affine))
    return _Joined(arrays[0].view.memory, "float32", strided, arrays), [
        Launch(Task(), *tables)
    ] if tables else []


def _tabulated(affine: Stage, norm: Normalization, channels: Extent, given: Sequence[Operand]) -> Stage:
    gamma, beta, mean, variance = map(flat, given)

    def write(at: At) -> Expr:
        group = quotient(at.channel, lowered(channels // norm.groups))
        group += at.item * lowered(norm.groups) if norm.per_item else 0
        deviation = tirx.sqrt(variance(offset=group).astype("float64") + tirx.const(norm.eps, "float64"))
        scale = (gamma(offset=at.channel).astype("float64") / deviation).astype("float32")
        shift = beta(offset=at.channel).astype("float64") - mean(offset=group).astype(
            "float64"
        ) * scale.astype("float64")
        return put(affine(at, term=0), scale) + put(affine(at, term=1), shift.astype("float32"))

    return stage(f"{affine.name}_result", {"item": affine.axes["item"], "channel": channels}, write)
