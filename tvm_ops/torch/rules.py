"""For each operator but convolution, the kernels of its forward and its backward pass."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tvm_ops.graph.movement import Concatenation
from tvm_ops.graph.network import Shape
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import Activate
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.problem.base import Operand
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.fusion import Activation
from tvm_ops.problem.normalize import Normalize
from tvm_ops.torch.reference import in_pytorch

Launch = Callable[..., list[Tensor]]  # of a problem and its inputs


class Rule(ABC):
    """`inputs` are the operator's. `extra` are the forward kernel's outputs after the first."""

    forward: Any
    backward: Any
    saves_inputs = True  # as PyTorch's own does, so that both allow the same edits before the backward pass

    @abstractmethod
    def __init__(self, operator: Any, x: Operand, shapes: tuple[Shape | None, ...]) -> None:
        """x has the layout and type to compute in."""

    def results(self, launch: Launch, inputs: Sequence[Any]) -> list[Tensor]:
        return launch(self.forward, *inputs)

    @abstractmethod
    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        """Of the leading inputs."""


@dataclass(frozen=True)
class BentNorm:
    """A normalisation and any leaky ReLU after it, as one node of autograd's."""

    norm: VolumeNorm
    slope: float | None

    def problem(self, x: Operand) -> Normalize:
        return self.norm.problem(x, slope=self.slope)


@in_pytorch.register
def _(operator: BentNorm, *inputs: Any) -> Tensor:
    y, activation = in_pytorch(operator.norm, *inputs), Activation.of_slope(operator.slope)
    return in_pytorch(Activate(activation), y) if activation else y


class _PoolRule(Rule):
    def __init__(self, operator: Any, x: Operand, shapes: tuple[Shape | None, ...]) -> None:
        self.forward = replace(operator.problem(x, operator.shape(x.shape)), indices=operator.kind == "max")
        self.backward = replace(self.forward, backward=True)

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad, *(inputs if self.forward.kind == "lp" else extra))


class _ResponseRule(Rule):
    def __init__(self, operator: ResponseNorm, x: Operand, shapes: tuple[Shape | None, ...]) -> None:
        self.forward = operator.problem(x)
        self.backward = replace(self.forward, backward=True)

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad, *inputs)


class _NormRule(Rule):
    def __init__(self, operator: VolumeNorm, x: Operand, shapes: tuple[Shape | None, ...]) -> None:
        self.forward = operator.problem(x)
        self.backward = replace(self.forward, backward=True)

    @staticmethod
    def _with_affine(inputs: Sequence[Any]) -> list[Tensor]:
        x, gamma, beta, *given = inputs
        gamma = x.new_ones(x.shape[1]) if gamma is None else gamma
        return [x, gamma, x.new_zeros(x.shape[1]) if beta is None else beta, *given]

    def results(self, launch: Launch, inputs: Sequence[Any]) -> list[Tensor]:
        return launch(self.forward, *self._with_affine(inputs))

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad, *self._with_affine(inputs), *extra)


class _ConcatRule(Rule):
    saves_inputs = False

    def __init__(self, operator: Concatenation, x: Any, shapes: Any) -> None:
        self.forward = Concat(x.shape[0], tuple(shape[1] for shape in shapes), x.shape[2:], x.dtype)
        self.backward = replace(self.forward, backward=True)

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad)


RULES: dict[type, type[Rule]] = {
    WindowPooling: _PoolRule,
    AdaptivePooling: _PoolRule,
    ResponseNorm: _ResponseRule,
    VolumeNorm: _NormRule,
    BentNorm: _NormRule,
    Concatenation: _ConcatRule,
}


@functools.lru_cache(4096)
def rule_for(operator: Any, x: Operand, shapes: tuple[Shape | None, ...]) -> Rule:
    return RULES[type(operator)](operator, x, shapes)
