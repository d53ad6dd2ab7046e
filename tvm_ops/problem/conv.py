"""The three contractions that make up convolution, deconvolution and their gradients."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from tvm_ops.problem.base import Axis, Operand, Problem

Contraction = Literal["forward", "data", "weights"]


@dataclass(frozen=True)
class Conv(Problem):
    """One contraction of y[n, k, o] = sum of x[n, c, o * stride + t * dilation - before] * w[k, c, t].

    "forward" computes y, "data" computes x (a deconvolution, or a convolution's input gradient) and
    "weights" computes w. The names x, y and weight keep their meaning in all three, so a
    deconvolution's input is y. 1D and 2D problems have leading unit axes.

    "forward" and "data" end with result = activation(sum * scale + bias), where scale and bias hold
    one value per result channel. Integer results are rounded to even and saturated.
    """

    op: ClassVar[str] = "conv"

    contraction: Contraction
    batch: int
    channels: int
    filters: int
    axes: tuple[Axis, Axis, Axis]
    groups: int = 1
    x_layout: str = "NCDHW"
    y_layout: str = "NCDHW"
    weight_layout: str = "OIDHW"  # O counts all filters, I the channels of one group
    x_dtype: str = "float32"
    y_dtype: str = "float32"
    weight_dtype: str = "float32"
    bias_dtype: str | None = None  # the sum's type, or float32 for a scaled integer sum; None for no bias
    scaled: bool = False  # by a float32 array
    slope: float | None = None  # of the activation below zero: 0.0 is ReLU, None is no activation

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
    def inputs(self) -> tuple[Operand, ...]:
        if self.contraction == "weights":
            return (self.x, self.y)
        per_channel = (self.outputs[0].shape[1],)
        return (
            self.x if self.contraction == "forward" else self.y,
            self.weight,
            *([Operand("bias", per_channel, self.bias_dtype)] if self.bias_dtype else []),
            *([Operand("scale", per_channel, "float32")] if self.scaled else []),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return ({"forward": self.y, "data": self.x, "weights": self.weight}[self.contraction],)

    @property
    def sum_dtype(self) -> str:
        """The type that products are accumulated in."""
        return {"float64": "float64", "int8": "int32"}.get(self.weight_dtype, "float32")

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.weight.elements * math.prod(axis.out for axis in self.axes)
