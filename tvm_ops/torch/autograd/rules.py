"""For each operator but convolution, the kernels of its forward and its backward pass."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tvm_ops.graph.across_channels import ChannelNorm, ChannelSoftmax
from tvm_ops.graph.movement import Concatenation, Resampling
from tvm_ops.graph.network import Shape
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import WHOLE, Activate
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.problem.base import Operand
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import activation_gradient, applied, constant, source
from tvm_ops.problem.fusion import Activation
from tvm_ops.problem.normalize import Normalize
from tvm_ops.torch.reference import in_pytorch

Launch = Callable[..., list[Tensor]]  # of a problem and its inputs


class Rule(ABC):
    """`inputs` are the operator's. `extra` are the forward kernel's further outputs, or a saved result."""

    forward: Any
    backward: Any
    # As PyTorch's own operator does, so that both allow the same edits before the backward pass.
    saves_inputs, saves_result = True, False

    @abstractmethod
    def __init__(self, operator: Any, x: Operand, shapes: tuple[Shape | None, ...]) -> None:
        """x has the layout and type to compute in."""

    def results(self, launch: Launch, inputs: Sequence[Any]) -> list[Tensor]:
        return launch(self.forward, *inputs)

    @abstractmethod
    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        """Of the leading inputs."""


@dataclass(frozen=True)
class ActivatedNorm:
    """A normalisation and any leaky ReLU after it, as one node of autograd's."""

    norm: VolumeNorm
    slope: float | None

    def problem(self, x: Operand) -> Normalize:
        return self.norm.problem(x, slope=self.slope)


@in_pytorch.register
def _(operator: ActivatedNorm, *inputs: Any) -> Tensor:
    y, activation = in_pytorch(operator.norm, *inputs), Activation.of_slope(operator.slope)
    return in_pytorch(Activate(activation), y) if activation else y


class _PoolRule(Rule):
    def __init__(self, operator: Any, x: Operand, shapes: tuple[Shape | None, ...]) -> None:
        self.forward = replace(operator.problem(x, operator.shape(x.shape)), indices=operator.kind == "max")
        self.backward = replace(self.forward, backward=True)

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad, *(inputs if self.forward.kind == "lp" else extra))


class _PairedRule(Rule):
    """The problem has a `backward` form, which takes the gradient and all that was saved."""

    def __init__(self, operator: Any, x: Operand, shapes: tuple[Shape | None, ...]) -> None:
        self.forward = operator.problem(x)
        self.backward = replace(self.forward, backward=True)

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad, *inputs, *extra)


class _SoftmaxRule(_PairedRule):
    saves_inputs, saves_result = False, True


class _ResamplingRule(_PairedRule):
    saves_inputs = False


class _ActivationRule(_PairedRule):
    def __init__(self, operator: Activate, x: Any, shapes: tuple[Shape | None, ...]) -> None:
        activation, (grad, saved), one = operator.activation, map(source, (0, 1)), constant(1)
        self.saves_result = activation.kind in ("relu", "sigmoid", "tanh")
        self.saves_inputs = not self.saves_result
        gradient = activation_gradient(grad, saved, activation)
        if activation.kind == "sigmoid":
            gradient = applied("mul", grad, applied("mul", saved, applied("sub", one, saved)))
        elif activation.kind == "tanh":
            gradient = applied("mul", grad, applied("sub", one, applied("mul", saved, saved)))
        self.forward = Elementwise(
            x.shape[0], x.shape[1], x.shape[2:], *operator.terms(),
            layout=x.layout, dtypes=(x.dtype,), out_dtype=x.dtype,
        )  # fmt: skip
        self.backward = replace(self.forward, formula=gradient, spans=(WHOLE,) * 2, dtypes=(x.dtype,) * 2)


class _NormRule(_PairedRule):
    @staticmethod
    def _with_affine(inputs: Sequence[Any]) -> list[Tensor]:
        x, gamma, beta, *given = inputs
        gamma = x.new_ones(x.shape[1]) if gamma is None else gamma
        return [x, gamma, x.new_zeros(x.shape[1]) if beta is None else beta, *given]

    def results(self, launch: Launch, inputs: Sequence[Any]) -> list[Tensor]:
        return launch(self.forward, *self._with_affine(inputs))

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad, *self._with_affine(inputs), *extra)


class _ChannelNormRule(_NormRule):
    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        return launch(self.backward, grad, *self._with_affine(inputs)[:2])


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
    ResponseNorm: _PairedRule,
    VolumeNorm: _NormRule,
    ActivatedNorm: _NormRule,
    ChannelNorm: _ChannelNormRule,
    ChannelSoftmax: _SoftmaxRule,
    Resampling: _ResamplingRule,
    Activate: _ActivationRule,
    Concatenation: _ConcatRule,
}


@functools.lru_cache(4096)
def rule_for(operator: Any, x: Operand, shapes: tuple[Shape | None, ...]) -> Rule:
    return RULES[type(operator)](operator, x, shapes)
