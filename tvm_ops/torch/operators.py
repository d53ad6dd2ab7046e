"""The operators under torch.ops.tvm_ops. A result has its input's layout."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.network import PLANAR
from tvm_ops.graph.normalization import ResponseNorm, VolumeNorm
from tvm_ops.graph.pooling import AdaptivePooling, WindowPooling
from tvm_ops.problem.axes import in_3d
from tvm_ops.problem.fusion import Activation
from tvm_ops.torch import internals
from tvm_ops.torch.autograd.convolution import ConvolutionCall
from tvm_ops.torch.autograd.rules import rule_for
from tvm_ops.torch.options import as_requested
from tvm_ops.torch.reference import activated, in_pytorch
from tvm_ops.torch.runtime.tensors import dtype_name, layout_of, needs_grad

_library = torch.library.Library("tvm_ops", "FRAGMENT")
_CONV = "Tensor x, Tensor weight, Tensor? bias=None, int[#] stride=1, int[#] padding=0"
_WINDOW = "int[#] kernel_size, int[#] stride=[], int[#] padding=0"
_MAX = f"Tensor x, {_WINDOW}, int[#] dilation=1, bool ceil_mode=False"
_AFFINE = "Tensor? weight=None, Tensor? bias=None, float eps=1e-05, float? slope=None"


@functools.lru_cache(4096)
def _layer(op: str, shape: tuple[int, ...], dtype: str, **fields: Any) -> Any:
    """It checks the options as tvm_ops's own functions do."""
    from tvm_ops.workloads.registry import LAYERS  # late, since an optimised model needs no layers

    return LAYERS[op](op=op, batch=shape[0], in_channels=shape[1], size=shape[2:], dtype=dtype, **fields)


def _layer_on(op: str, x: Tensor, **fields: Any) -> Any:
    return _layer(op, tuple(map(int, x.shape)), dtype_name(x.dtype), **fields)


def _conv(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, slope: Any, **options: Any) -> Tensor:
    if weight.dim() != x.dim() or weight.dtype != x.dtype:
        raise ValueError(
            f"weight must have x's {x.dim()} axes and type {x.dtype}, not {weight.dim()} and {weight.dtype}"
        )
    leading, second, *taps = map(int, weight.shape)
    transposed, groups = op.startswith("deconv"), options["groups"]
    layer = _layer_on(
        op, x, out_channels=second * groups if transposed else leading, kernel=tuple(taps), **options
    )
    channels = layer.in_channels
    expected = (channels, second, *taps) if transposed else (leading, channels // groups, *taps)
    if (leading, second, *taps) != expected:
        raise ValueError(f"weight must be of shape {expected} for x's channels, not {tuple(weight.shape)}")
    before, extra = in_3d(layer.padding, 0), in_3d(layer.output_padding or (0,), 0)
    after: Any = tuple(cells - more for cells, more in zip(before, extra, strict=True))
    operator = Convolution(
        in_3d(layer.stride, 1), before, after, in_3d(layer.dilation, 1), groups, transposed
    )
    if internals.is_transformed():
        return activated(in_pytorch(operator, x, weight, bias), slope)
    fused = None if needs_grad(x, weight, bias) else Activation.of_slope(slope)
    inputs, operator = (x, weight, bias), as_requested(operator)
    (y,) = ConvolutionCall(operator, inputs, x.dtype, layout_of(x) or PLANAR, fused).run(inputs)
    return y if fused else activated(y, slope)


def _applied(operator: Any, *inputs: Any, slope: float | None = None) -> tuple[Tensor, ...]:
    if internals.is_transformed():
        return (activated(in_pytorch(operator, *inputs), slope),)
    return rule_for(operator, inputs, inputs[0].dtype, slope=slope).run(inputs)


def _pool(op: str, x: Tensor, kernel_size: Any, stride: Any, **options: Any) -> Any:
    layer = _layer_on(
        op.removesuffix("_with_indices"), x, kernel=kernel_size, stride=stride or None, **options
    )
    pads, kind = in_3d(layer.padding, 0), op.partition("_")[0]
    operator = WindowPooling(
        kind, in_3d(layer.kernel, 1), in_3d(layer.stride or layer.kernel, 1), pads, pads,  # type: ignore[arg-type]
        in_3d(layer.dilation, 1), layer.ceil_mode, options.get("count_include_pad", False),
        options.get("divisor_override"), options.get("p"),
    )  # fmt: skip
    if not op.endswith("indices"):
        return _applied(operator, x)[0]
    if internals.is_transformed():
        return getattr(functional, op)(x, kernel_size, stride or None, **options)
    return _applied(operator, x)


def _adaptive_pool(op: str, x: Tensor, output_size: Any) -> Tensor:
    size = in_3d(_layer_on(op, x, output_size=output_size).output_size, 1)
    return _applied(AdaptivePooling("max" if "max" in op else "avg", size), x)[0]


def _lrn(op: str, x: Tensor, size: int, **options: Any) -> Tensor:
    layer = _layer_on(op, x, window=size, **options)
    return _applied(ResponseNorm(layer.window, layer.alpha, layer.beta, layer.k), x)[0]


def _norm(
    op: str, x: Tensor, weight: Any, bias: Any, eps: float, slope: Any, num_groups: int | None = None
) -> Tensor:
    groups = x.shape[1] if num_groups is None else num_groups
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"num_groups must divide x's {x.shape[1]} channels, and {groups} does not")
    if x.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"x must be float32 or float64, not {x.dtype}")
    return _applied(VolumeNorm(int(groups), "item", eps), x, weight, bias, slope=slope)[0]


def _define(name: str, arguments: str, run: Callable[..., Any], ranks: range) -> None:
    """Composite: autograd and fake tensors both follow from the functions that it calls."""
    results = "(Tensor, Tensor)" if name.endswith("indices") else "Tensor"
    _library.define(f"{name}({arguments}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    declared = getattr(torch.ops.tvm_ops, name).default._schema.arguments

    def call(*given: Any) -> Any:
        values = (*given, *(each.default_value for each in declared[len(given) :]))
        found: dict[str, Any] = {
            each.name: tuple(v) if isinstance(v, list) else v
            for each, v in zip(declared, values, strict=True)
        }
        x = found["x"]
        if x.dim() - 2 not in ranks or not x.numel():
            axes = " or ".join(str(rank + 2) for rank in ranks)
            raise ValueError(f"x must have {axes} axes, none of them empty, not shape {tuple(x.shape)}")
        if found.get("slope") is not None and not 0 <= found["slope"] < float("inf"):
            raise ValueError(f"slope must be None, or finite and at least 0, not {found['slope']}")
        return run(name, **found)

    _library.impl(name, call, "CompositeImplicitAutograd")


_IN_EACH_RANK: dict[str, tuple[str, Callable[..., Any]]] = {
    "conv#d": (f"{_CONV}, int[#] dilation=1, int groups=1, float? slope=None", _conv),
    "deconv#d": (
        f"{_CONV}, int[#] output_padding=0, int groups=1, int[#] dilation=1, float? slope=None",
        _conv,
    ),
    "max_pool#d": (_MAX, _pool),
    "max_pool#d_with_indices": (_MAX, _pool),
    "avg_pool#d": (
        f"Tensor x, {_WINDOW}, bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None",
        _pool,
    ),
    "lp_pool#d": (f"Tensor x, float p, {_WINDOW}, int[#] dilation=1, bool ceil_mode=False", _pool),
    "adaptive_avg_pool#d": ("Tensor x, int[#] output_size", _adaptive_pool),
    "adaptive_max_pool#d": ("Tensor x, int[#] output_size", _adaptive_pool),
}
for _rank in (1, 2, 3):
    for _name, (_arguments, _run) in _IN_EACH_RANK.items():
        _define(
            _name.replace("#", str(_rank)), _arguments.replace("#", str(_rank)), _run, range(_rank, _rank + 1)
        )
_define("lrn", "Tensor x, int size, float alpha=0.0001, float beta=0.75, float k=1.0", _lrn, range(1, 4))
_define("instance_norm", f"Tensor x, {_AFFINE}", _norm, range(1, 4))
_define("group_norm", f"Tensor x, int num_groups, {_AFFINE}", _norm, range(1, 4))
