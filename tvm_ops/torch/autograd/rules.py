"""For each operator but convolution, the kernels of its forward and its backward pass."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from tvm_ops.graph.across_channels import ChannelNorm, ChannelSoftmax
from tvm_ops.graph.movement import Concatenation, Resampling
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pointwise import WHOLE, Activate
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.problem.concat import Concat
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import activation_gradient, applied, constant, source
from tvm_ops.torch.reference import activated, in_full_precision

Launch = Callable[..., list[Tensor]]  # of a problem and its inputs
WITH_RULES = (
    WindowPooling, AdaptivePooling, ResponseNorm, VolumeNorm, ChannelNorm, ChannelSoftmax, Resampling,
    Activate, Concatenation,
)  # fmt: skip
_SAVES: dict[type, Any] = {ChannelSoftmax: "result", Resampling: "nothing", Concatenation: "nothing"}


@dataclass(frozen=True)
class Rule:
    """The backward kernel takes the gradient, the leading inputs that it has room for, and `extra`.

    Those are the forward kernel's further outputs, or its saved result.
    """

    operator: Any
    forward: Any
    backward: Any
    # As PyTorch's own operator does, so that both allow the same edits before the backward pass.
    saves: Literal["inputs", "result", "nothing"] = "inputs"
    slope: float | None = None  # of a leaky ReLU that is fused into a normalisation

    def results(self, launch: Launch, inputs: Sequence[Any]) -> list[Tensor]:
        return launch(self.forward, *self._with_affine(inputs))

    def gradients(self, launch: Launch, grad: Tensor, inputs: Sequence[Any], extra: Sequence[Tensor]) -> Any:
        """Of the leading inputs."""
        read = self._with_affine(inputs)[: len(self.backward.inputs) - 1 - len(extra)]
        return launch(self.backward, grad, *read, *extra)

    def in_pytorch(self, *inputs: Any) -> Tensor:
        return activated(in_full_precision(self.operator, *inputs), self.slope)

    def _with_affine(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(self.operator, VolumeNorm | ChannelNorm):
            return inputs
        x, gamma, beta, *given = inputs
        gamma = x.new_ones(x.shape[1]) if gamma is None else gamma
        return [x, gamma, x.new_zeros(x.shape[1]) if beta is None else beta, *given]


@functools.lru_cache(4096)
def rule_for(operator: Any, x: Any, shapes: tuple[Any, ...], slope: float | None = None) -> Rule:
    """The operand x has the layout and type to compute in. `shapes` are those of all inputs."""
    forward: Any
    if isinstance(operator, Activate):
        return _activation_rule(operator, x)
    if isinstance(operator, WindowPooling | AdaptivePooling):
        forward = replace(operator.problem(x, operator.shape(x.shape)), indices=operator.kind == "max")
    elif isinstance(operator, Concatenation):
        forward = Concat(x.shape[0], tuple(shape[1] for shape in shapes), x.shape[2:], x.dtype)
    else:
        forward = operator.problem(x) if slope is None else operator.problem(x, slope=slope)
    backward = replace(forward, backward=True)
    return Rule(operator, forward, backward, _SAVES.get(type(operator), "inputs"), slope)


def _activation_rule(operator: Activate, x: Any) -> Rule:
    activation, (grad, saved), one = operator.activation, map(source, (0, 1)), constant(1)
    gradient = activation_gradient(grad, saved, activation)
    if activation.kind == "sigmoid":
        gradient = applied("mul", grad, applied("mul", saved, applied("sub", one, saved)))
    elif activation.kind == "tanh":
        gradient = applied("mul", grad, applied("sub", one, applied("mul", saved, saved)))
    forward = Elementwise(
        x.shape[0], x.shape[1], x.shape[2:], *operator.terms(),
        layout=x.layout, dtypes=(x.dtype,), out_dtype=x.dtype,
    )  # fmt: skip
    backward = replace(forward, formula=gradient, spans=(WHOLE,) * 2, dtypes=(x.dtype,) * 2)
    saves_result = activation.kind in ("relu", "sigmoid", "tanh")
    return Rule(operator, forward, backward, "result" if saves_result else "inputs")
