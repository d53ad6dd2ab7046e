"""Normalisation and its gradient, in NCDHW or NDHWC and in float32 or float64."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from tvm_ops.problem.base import Operand
from tvm_ops.problem.channelwise import Channelwise
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class Normalize(Channelwise):
    """y = activation((x - mean) / sqrt(variance + eps) * gamma + beta), with gamma and beta per channel.

    The mean and biased variance are those of each of `groups` runs of channels, taken over one "item"
    (instance and group normalisation) or the whole "batch", or else "given" for the whole batch or
    "given_by_item". A residual is added "before" or "after" the activation. With `normalizes_residual` it is
    first normalised alike, by vectors and given statistics of its own, as a block's shortcut is.
    With `backward`, the gradients from grad_y.
    """

    op: ClassVar[str] = "normalize"

    groups: Extent
    statistics: Literal["item", "batch", "given", "given_by_item"] = "item"
    eps: float = 1e-5
    slope: float | None = None  # of the activation below zero: 0.0 is ReLU, None is no activation
    learnt_slopes: bool = False  # PReLU, forward only
    residual: Literal["before", "after"] | None = None
    backward: bool = False
    normalizes_residual: bool = False  # forward only

    def with_extents(self, extents: Sequence[Extent]) -> Self:
        found = super().with_extents(extents)
        return replace(found, groups=found.channels) if self.groups == self.channels else found

    @property
    def items(self) -> int:
        """How many sets of statistics there are."""
        return self.batch if self.statistics.endswith("item") else 1

    @property
    def given(self) -> bool:
        return self.statistics.startswith("given")

    @property
    def gated_by_y(self) -> bool:
        """Whether the activation's side needs y as well as x. Else the residual's gradient is grad_y."""
        return self.residual == "before" and self.slope is not None

    @property
    def inputs(self) -> tuple[Operand, ...]:
        affine = self._per_channel("gamma", "beta")
        if self.backward:
            return (
                *self._volumes("grad_y", "x"),
                *affine,
                *self._moments,
                *self._volumes("y") * self.gated_by_y,
            )
        second = (*affine, *self._moments) * self.normalizes_residual
        return (
            self.x,
            *affine,
            *self._moments * self.given,
            *self._per_channel("slopes") * self.learnt_slopes,
            *self._volumes("residual") * bool(self.residual),
            *(replace(each, name=f"residual_{each.name}") for each in second),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        if self.backward:
            affine = self._per_channel("grad_gamma", "grad_beta")
            return (*self._volumes("grad_x"), *affine, *self._volumes("grad_residual") * self.gated_by_y)
        return (*self._volumes("y"), *self._moments * (not self.given))

    @property
    def _moments(self) -> tuple[Operand, ...]:
        return tuple(Operand(name, (self.items * self.groups,), self.dtype) for name in ("mean", "variance"))

    def _volumes(self, *names: str) -> tuple[Operand, ...]:
        return tuple(replace(self.x, name=name) for name in names)

    def _per_channel(self, *names: str) -> tuple[Operand, ...]:
        return tuple(Operand(name, (self.channels,), self.dtype) for name in names)
