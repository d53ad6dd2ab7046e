"""The operations that a rewritten graph and the library operators call. Each reads layouts from strides."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tvm_ops.problem.arguments import axis_letters
from tvm_ops.problem.axes import simplest_layout
from tvm_ops.problem.normalize import Normalize
from tvm_ops.torch import autograd
from tvm_ops.torch.autograd import needs_grad
from tvm_ops.torch.launch import kernel, launch, layer_of, size_in_3d, volume_fields
from tvm_ops.torch.tensors import CHANNELS_LAST, PLANAR, dense_strides, dtype_name, has_strides, layout_of
from tvm_ops.workloads.conv import ConvLayer
from tvm_ops.workloads.layer import Layer

_problem = functools.lru_cache(4096)(Normalize)


def conv_layer(x: Tensor, weight: Tensor, *, op: str, groups: int, **options: Any) -> ConvLayer:
    """Raises ValueError or TypeError for a convolution that we cannot run."""
    transposed = op.startswith("deconv")
    leading, second, *taps = map(int, weight.shape)
    letters = ("IO" if transposed else "OI") + axis_letters(len(taps))
    if layout_of(weight) == CHANNELS_LAST:
        letters = letters[0] + letters[2:] + letters[1]
    return layer_of(
        ConvLayer, op=op, out_channels=second * groups if transposed else leading, kernel=tuple(taps),
        groups=groups, weight_layout=letters, **volume_fields(x), **options,
    )  # fmt: skip


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    folded: Sequence[Any] | None = None,
    slope: float | None = None,
    **options: Any,
) -> Tensor:
    """`folded` is a batch normalisation's gamma, beta, mean, variance and eps, for inference.

    Its factor is applied to each sum while that is in a register, so that the packed weight needs no copy.
    """
    scale = []
    if folded:
        gamma, beta, mean, variance, eps = folded
        factor = (variance + eps).rsqrt() * (1 if gamma is None else gamma)
        bias = ((0 if bias is None else bias) - mean) * factor + (0 if beta is None else beta)
        scale = [factor]
    activation = None if slope is None else ("leaky_relu", slope) if slope else "relu"
    layer = conv_layer(x, weight, bias=bias is not None, scale=bool(scale), activation=activation, **options)
    if needs_grad(x, weight, bias):
        return autograd.Convolution.apply(x, weight, bias, layer)
    return launch(layer, "forward", x, weight, *([] if bias is None else [bias]), *scale, keep_packed=True)[0]


def pool(x: Tensor, *, op: str, indices: bool = False, **options: Any) -> Any:
    """y, or with `indices` both."""
    layer = layer_of(Layer.by_op[op], op=op, **volume_fields(x), **options)
    if not indices and not needs_grad(x):
        return launch(layer, "forward", x)[0]
    if op.startswith(("lp", "lrn")):
        return autograd.Nonlinear.apply(x, layer)
    results = autograd.Pooling.apply(x, layer)
    return results if indices else results[0]


def normalize(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    running: Sequence[Tensor] = (),
    momentum: float = 0.0,
    slopes: Tensor | None = None,
    added: Tensor | None = None,
    overwrite: bool = False,
    **fields: Any,
) -> Tensor:
    """`fields` are those of Normalize. `running` holds the statistics to use, or else to update."""
    batch, channels, size, dtype = int(x.shape[0]), int(x.shape[1]), size_in_3d(x), dtype_name(x)
    problem = _problem(
        batch, channels, size, learnt_slopes=slopes is not None, dtype=dtype, out_dtype=dtype,
        layout=simplest_layout(layout_of(x), channels, size), **fields,
    )  # fmt: skip
    gamma = x.new_ones(channels) if gamma is None else gamma
    beta = x.new_zeros(channels) if beta is None else beta
    given = running if problem.statistics == "given" else ()
    if needs_grad(x, gamma, beta, added):
        y, *moments = autograd.Normalization.apply(x, gamma, beta, added, problem, *given)
    else:
        rest = [
            each for each in (None if slopes is None else slopes.expand(channels), added) if each is not None
        ]
        y, *moments = launch(kernel(problem), "run", x, gamma, beta, *given, *rest, overwrite=overwrite)
    if running and not given:
        count = batch * problem.positions
        # Like PyTorch's own kernel, this leaves the version counters alone.
        running[0].data.lerp_(moments[0], momentum)
        running[1].data.lerp_(moments[1] * (count / (count - 1)), momentum)
    return y


def concat(*parts: Tensor) -> Tensor:
    return autograd.Concatenation.apply(*parts)


def restore(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """x with the strides that PyTorch would have given it."""
    if has_strides(x, strides):
        return x
    wanted = PLANAR if strides == dense_strides(x.shape, range(x.dim())) else None
    if wanted and x.dim() <= 5 and x.is_floating_point() and layout_of(x) == CHANNELS_LAST:
        return autograd.Reordering.apply(x, wanted)
    return x.new_empty_strided(x.shape, strides).copy_(x)
