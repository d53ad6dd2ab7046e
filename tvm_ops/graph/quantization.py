"""Nodes of quantised networks, whose volumes are bytes that stand for (byte - zero point) * scale."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.lowering import Lowering, Operator
from tvm_ops.graph.movement import Padding
from tvm_ops.graph.network import Fusion
from tvm_ops.graph.pointwise import WHOLE, Pointwise
from tvm_ops.problem.base import Operand
from tvm_ops.problem.formula import Formula
from tvm_ops.problem.fusion import Activation, Epilogue
from tvm_ops.runtime.program import Buffer


def quantizing(dtype: str, quotient: str = "x0 x1 div") -> str:
    """The formula of a value, a scale and a zero point. Ties go to even before the zero point is added."""
    limits = np.iinfo(dtype)
    return f"{quotient} round x2 add {float(limits.min)} max {float(limits.max)} min {dtype}"


DEQUANTIZING = "x0 float32 x2 sub x1 mul"


class _PerTensor(Pointwise):
    """Of x, a scale and a zero point. Those are inputs, so that all layers share one kernel."""

    typed = takes_any_type = True


@dataclass(frozen=True)
class Quantization(_PerTensor):
    dtype: str

    def terms(self) -> tuple[Formula, tuple[str, ...]]:
        return tuple(quantizing(self.dtype).split()), (WHOLE, "", "")


@dataclass(frozen=True)
class Dequantization(_PerTensor):
    def terms(self) -> tuple[Formula, tuple[str, ...]]:
        return tuple(DEQUANTIZING.split()), (WHOLE, "", "")


@dataclass(frozen=True)
class ScaledConvolution(Operator):
    """activation(convolution(x, weight) * scale + shift), rounded and saturated if its node holds bytes.

    x may be bytes, and the weight then int8. The padding holds `zero_point`.
    """

    convolution: Convolution
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    activation: Activation | None
    zero_point: int
    changes_layout = True

    def lower(self, into: Lowering, fusion: Fusion) -> Buffer:
        convolution, node = self.convolution, fusion.head
        x, weight = map(into.stored, node.inputs)
        if self.zero_point and any((*convolution.before, *convolution.after)):
            x = Padding(convolution.before, convolution.after, value=self.zero_point).padded(into, x)
            convolution = replace(convolution, before=(0, 0, 0), after=(0, 0, 0))
        y: Any = Operand("y", node.shape, node.dtype, into.best_layout(fusion))
        epilogue = Epilogue("float32", True, self.activation)
        problem = convolution.problem(x.operand, weight.operand, y, epilogue=epilogue)
        ending = (
            into.table(node.shape[1], "float32", np.array(each).copy) for each in (self.shift, self.scale)
        )
        return into.step(problem, x, weight, *ending, algorithm=convolution.algorithm)[0]
