"""The three contractions that make up convolution, deconvolution and their gradients."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self, TypeVar

from tvm_ops.problem.base import Axis, Operand, Problem, axis_extents, resized
from tvm_ops.problem.fusion import Activation, Epilogue, Prologue
from tvm_ops.problem.sizes import Extent

P = TypeVar("P", bound=Problem)
Contraction = Literal["forward", "data", "weights"]
# A convolution's error, as a share of its weights' magnitudes times the largest value in its window.
WINDOW_BOUND = 1e-3
SIZE_EXTENTS = 7  # the batch, the sizes and the outs. Counts of channels follow them.
PRECISIONS = ("single", "half")
# In half precision, a layer's RMS error as a share of its result's RMS.
HALF_RMS_BOUND = 1e-3


@dataclass(frozen=True)
class Conv(Problem):
    """One contraction of y[n, k, o] = sum of x[n, c, o * stride + t * dilation - before] * w[k, c, t].

    "forward" computes y, "data" computes x (a deconvolution, or a convolution's input gradient) and
    "weights" computes w. The names x, y and weight keep their meaning in all three, so a
    deconvolution's input is y. 1D and 2D problems have leading unit axes.

    "forward" and "data" gather a target from a source, and may have a prologue and an epilogue.

    The precision "half" allows products of 16-bit values, within HALF_RMS_BOUND and with float32's range.
    It changes no operand, and a plan in float32 serves it too.
    """

    op: ClassVar[str] = "conv"

    contraction: Contraction
    batch: Extent
    channels: Extent
    filters: Extent
    axes: tuple[Axis, Axis, Axis]
    groups: Extent = 1
    x_layout: str = "NCDHW"
    y_layout: str = "NCDHW"
    weight_layout: str = "OIDHW"  # O counts all filters, I the channels of one group
    x_dtype: str = "float32"
    y_dtype: str = "float32"
    weight_dtype: str = "float32"
    prologue: Prologue = Prologue()  # noqa: RUF009
    epilogue: Epilogue = Epilogue()  # noqa: RUF009
    precision: str = "single"

    @property
    def x(self) -> Operand:
        shape = (self.batch, self.channels, *(axis.size for axis in self.axes))
        return Operand("x", shape, self.x_dtype, self.x_layout)

    @property
    def y(self) -> Operand:
        shape = (self.batch, self.filters, *(axis.out for axis in self.axes))
        return Operand("y", shape, self.y_dtype, self.y_layout)

    @property
    def weight(self) -> Operand:
        shape = (self.filters, self.channels // self.groups, *(axis.kernel for axis in self.axes))
        return Operand("weight", shape, self.weight_dtype, self.weight_layout)

    @property
    def source(self) -> Operand:
        return self.y if self.contraction == "data" else self.x

    @property
    def target(self) -> Operand:
        return self.x if self.contraction == "data" else self.y

    @property
    def part_operands(self) -> list[tuple[Operand, ...]]:
        """For each part of the prologue its array, and any gamma, beta, mean and variance."""
        source, found = self.source, []
        for number, part in enumerate(self.prologue.parts):
            size = (cells // factor for cells, factor in zip(source.shape[2:], part.upsampling, strict=True))
            array = replace(source, name=f"part{number}", shape=(self.batch, part.channels, *size))
            counts = {}
            if norm := part.normalization:
                moments = norm.groups * (self.batch if norm.per_item else 1)
                counts = {"gamma": part.channels, "beta": part.channels, "mean": moments, "variance": moments}
            found.append(
                (array, *(Operand(f"{name}{number}", (n,), "float32") for name, n in counts.items()))
            )
        return found

    @property
    def inputs(self) -> tuple[Operand, ...]:
        """The source or its first part, the weight, the epilogue's operands, and the prologue's others."""
        if self.contraction == "weights":
            return (self.x, self.y)
        epilogue, per_channel = self.epilogue, (self.target.shape[1],)
        first, *others = [each for part in self.part_operands for each in part] or [self.source]
        return (
            first,
            self.weight,
            *([Operand("bias", per_channel, epilogue.bias_dtype)] if epilogue.bias_dtype else []),
            *([Operand("scale", per_channel, "float32")] if epilogue.scaled else []),
            *([replace(self.target, name="residual")] if epilogue.residual else []),
            *others,
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        if self.contraction == "weights":
            return (self.weight,)
        groups = self.epilogue.moment_groups
        names = ("mean", "variance") if self.epilogue.has_moments else ()
        return (self.target, *(Operand(name, (self.batch * groups,), "float32") for name in names))

    @property
    def extents(self) -> tuple[Extent, ...]:
        counts = [self.channels, self.filters]
        counts += [self.epilogue.moment_groups] if self.epilogue.has_moments else []
        for part in self.prologue.parts:
            counts += [part.channels, *([part.normalization.groups] if part.normalization else [])]
        return (self.batch, *axis_extents(self.axes), *counts)

    @property
    def volume(self) -> Extent:
        return self.batch * math.prod(axis.out for axis in self.axes)

    def with_extents(self, extents: Sequence[Extent]) -> Self:
        """They may end with x's channels, as those in stored bundles do. A lone part then follows those."""
        (batch, *sizes), (channels, *counts) = extents[:SIZE_EXTENTS], extents[SIZE_EXTENTS:]
        sized = replace(self, batch=batch, axes=resized(self.axes, sizes), channels=channels)
        if not counts:
            return replace(sized, prologue=self._prologue_of(channels))
        return replace(sized, groups=channels if self.is_depthwise else self.groups)._with_counts(
            iter(counts)
        )

    @property
    def is_depthwise(self) -> bool:
        """With one filter for each channel. Its groups then follow its channels to other extents."""
        return bool(self.groups == self.channels == self.filters != 1)

    def _with_counts(self, counts: Iterator[Extent]) -> Self:
        filters, epilogue, parts = next(counts), self.epilogue, []
        if epilogue.has_moments:
            epilogue = replace(epilogue, moment_groups=next(counts))
        for part in self.prologue.parts:
            channels, norm = next(counts), part.normalization
            norm = norm and replace(norm, groups=next(counts))
            parts.append(replace(part, channels=channels, normalization=norm))
        return replace(self, filters=filters, prologue=Prologue(tuple(parts)), epilogue=epilogue)

    def _prologue_of(self, channels: Extent) -> Prologue:
        prologue = self.prologue
        if len(prologue.parts) == 1 and self.contraction == "forward":
            (part,) = prologue.parts
            if (norm := part.normalization) and norm.groups == self.channels:
                part = replace(part, normalization=replace(norm, groups=channels))
            prologue = Prologue((replace(part, channels=channels),))
        return prologue

    def to_json(self) -> dict[str, Any]:
        """The epilogue's fields stand beside the others, and a straight activation is a "slope"."""
        found = super().to_json()
        if found.pop("epilogue", None):
            found |= {name: value for name, value in asdict(self.epilogue).items() if value}
            if self.epilogue.activation and self.epilogue.activation.slope is not None:
                found["slope"] = found.pop("activation")["alpha"]
        return found | ({"prologue": asdict(self.prologue)} if self.prologue.parts else {})

    @classmethod
    def from_fields(cls, values: dict[str, Any]) -> Self:
        ending = {field.name: values.pop(field.name) for field in fields(Epilogue) if field.name in values}
        given, straight = ending.pop("activation", None), Activation.of_slope(values.pop("slope", None))
        epilogue = Epilogue(activation=Activation(**given) if given else straight, **ending)
        prologue = Prologue.from_json(values.pop("prologue", {"parts": []}))
        if values.get("precision", "single") not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}")
        return cls(**values, prologue=prologue, epilogue=epilogue)

    @property
    def sum_dtype(self) -> str:
        """The type that products are accumulated in."""
        return {"float64": "float64", "int8": "int32"}.get(self.weight_dtype, "float32")

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.weight.elements * math.prod(axis.out for axis in self.axes)


def in_precision(problem: P, precision: str) -> P:
    """What no 16-bit kernel serves stays single, and so keeps its records and its compiled kernels."""
    if not isinstance(problem, Conv):
        return problem
    overlaps = any(axis.kernel > axis.stride for axis in problem.axes)
    gathers = problem.contraction != "weights" and problem.sum_dtype == "float32"
    precision = precision if overlaps and gathers and not problem.is_depthwise else "single"
    return problem if precision == problem.precision else replace(problem, precision=precision)


def is_half(problem: Problem) -> bool:
    return isinstance(problem, Conv) and problem.precision == "half"
