"""Nodes that treat each cell by itself. A chain of them is one formula, and so one pass."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from tvm_ops.graph.lowering import Lowering, Operator, Source
from tvm_ops.graph.network import CHANNELS_LAST, Fusion, Shape
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import Formula, activated, applied, constant, source, substituted
from tvm_ops.problem.fusion import Activation, Part
from tvm_ops.runtime.program import Buffer

WHOLE = "NCDHW"


class Pointwise(Operator):
    @abstractmethod
    def terms(self) -> tuple[Formula, tuple[str, ...]]:
        """Its formula, and the axes that each input has in full."""

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        formulas: dict[int, Formula] = {}
        reads: list[tuple[int, str]] = []
        for value in fusion.values:
            (formula, spans), inputs = into.nodes[value].operator.terms(), []
            for read in zip(into.nodes[value].inputs, spans, strict=True):
                if read[0] not in formulas and read not in reads:
                    reads.append(read)
                inputs.append(formulas.get(read[0]) or source(reads.index(read)))
            formulas[value] = substituted(formula, inputs)
        shape: Any = fusion.head.shape
        typed = any(getattr(into.nodes[value].operator, "typed", False) for value in fusion.values)
        volumes = [into.stored(value).operand.layout for value, span in reads if span == WHOLE]
        layout = CHANNELS_LAST if CHANNELS_LAST in volumes or not volumes else volumes[0]
        layout, dtype = into.layout(fusion.result, layout), into.nodes[fusion.result].dtype
        buffers = [
            into.volume(value, layout)
            if len(into.nodes[value].shape) == 5
            else into.vector(value, shape[1], "float64" if dtype == "float64" and not typed else "float32")
            for value, _ in reads
        ]
        dtypes = tuple(each.operand.dtype for each in buffers)
        problem = Elementwise(
            shape[0], shape[1], shape[2:], formulas[fusion.result], tuple(span for _, span in reads),
            layout=layout, dtypes=() if {*dtypes} == {"float32"} else dtypes, out_dtype=dtype, wraps=typed,
        )  # fmt: skip
        return into.step(problem, *buffers, in_place=reads[0][1] == WHOLE and dtypes[0] == dtype)[0]


@dataclass(frozen=True)
class Activate(Pointwise):
    activation: Activation

    def terms(self) -> tuple[Formula, tuple[str, ...]]:
        return activated(source(0), self.activation), (WHOLE,)

    def sources(self, into: Lowering, fusion: Fusion) -> list[Source]:
        part = Part(fusion.head.shape[1], activation=self.activation)
        return [Source(part, (into.volume(fusion.head.inputs[0], CHANNELS_LAST),))]


@dataclass(frozen=True)
class Prelu(Pointwise):
    """Of x and its slopes: one for each channel, or one for all."""

    def terms(self) -> tuple[Formula, tuple[str, ...]]:
        x, slopes = source(0), source(1)
        formula = applied("where", applied("less", x, constant(0)), applied("mul", x, slopes), x)
        return formula, (WHOLE, "C")

    def shape(self, x: Shape, slopes: Shape) -> Shape:
        if slopes not in ((1,), (x[1],)):
            raise ValueError(f"{x[1]} channels cannot take slopes of shape {slopes}")
        return x


@dataclass(frozen=True)
class Sum(Pointwise):
    """Of two volumes of one shape, which a convolution or a normalisation can take as its residual."""

    def terms(self) -> tuple[Formula, tuple[str, ...]]:
        return applied("add", source(0), source(1)), (WHOLE, WHOLE)

    def shape(self, first: Shape, second: Shape) -> Shape:
        if first != second:
            raise ValueError(f"cannot add volumes of shapes {first} and {second}")
        return first


@dataclass(frozen=True)
class Calculate(Pointwise):
    """Any formula. Each input has five axes: those that its span names in full, and one cell on the rest.

    If it is `typed`, its values need not all be of one floating-point type.
    """

    formula: Formula
    spans: tuple[str, ...]
    typed: bool = False
    takes_any_type = True

    def terms(self) -> tuple[Formula, tuple[str, ...]]:
        return self.formula, self.spans

    def shape(self, *inputs: Shape) -> Shape:
        pairs = list(zip(inputs, self.spans, strict=True))
        result = [
            next((shape[at] for shape, span in pairs if axis in span), 1) for at, axis in enumerate(WHOLE)
        ]
        for shape, span in pairs:
            if list(shape) != [n if axis in span else 1 for axis, n in zip(WHOLE, result, strict=True)]:
                raise ValueError(f"cannot broadcast shapes {inputs}")
        return tuple(result)
