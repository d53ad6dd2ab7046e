"""Operators that reduce over the channels at each position."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tvm_ops.problem.base import Operand
from tvm_ops.problem.channelwise import Channelwise

MOST_CHANNELS = 1 << 14  # a tile's sums are plain ones, and it should stay in the cache


@dataclass(frozen=True)
class Softmax(Channelwise):
    """Or with `log` its logarithm. With `backward`, the gradient of x from grad_y and y.

    Each gradient has its tensor's type and layout.
    """

    op: ClassVar[str] = "softmax"

    out_layout: str
    log: bool = False
    backward: bool = False

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (self._like_y("grad_y"), self._like_y("y")) if self.backward else (self.x,)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        grad_x = Operand("grad_x", self.x.shape, self.dtype, self.layout)
        return (grad_x if self.backward else self._like_y("y"),)

    def _like_y(self, name: str) -> Operand:
        return Operand(name, self.x.shape, self.out_dtype, self.out_layout)


@dataclass(frozen=True)
class LayerNorm(Channelwise):
    """(x - mean) / sqrt(variance + eps) * gamma + beta, by the moments of each position's channels.

    With `backward`, the gradients of x, gamma and beta. The vectors are float32, or float64 if x is.
    With `moments`, the forward pass also gives each position's mean and inverse deviation, and the backward
    pass takes those in place of working them out again.
    """

    op: ClassVar[str] = "layer_norm"

    eps: float = 1e-5
    backward: bool = False
    moments: bool = False

    @property
    def inputs(self) -> tuple[Operand, ...]:
        if self.backward:
            return (self._volume("grad_y", self.out_dtype), self.x, self._vector("gamma"), *self._moments)
        return (self.x, self._vector("gamma"), self._vector("beta"))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        if self.backward:
            return (self._volume("grad_x", self.dtype), self._vector("grad_gamma"), self._vector("grad_beta"))
        return (self._volume("y", self.out_dtype), *self._moments)

    @property
    def _moments(self) -> list[Operand]:
        names = ("mean", "rstd") if self.moments else ()
        return [replace(self._vector(name), shape=(self.batch * self.positions,)) for name in names]

    def _volume(self, name: str, dtype: str) -> Operand:
        return Operand(name, self.x.shape, dtype, self.layout)

    def _vector(self, name: str) -> Operand:
        return Operand(name, (self.channels,), "float64" if self.dtype == "float64" else "float32")


@dataclass(frozen=True)
class ArgMax(Channelwise):
    """The first channel that holds the largest value, or the `last`. NaN is the largest, and y is int64."""

    op: ClassVar[str] = "argmax"

    last: bool = False

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.batch, 1, *self.size), "int64", self.layout),)
