"""The operators under torch.ops.tvm_ops. A result has its input's layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvm_ops.torch import steps

_library = torch.library.Library("tvm_ops", "FRAGMENT")
_CONV = "Tensor x, Tensor weight, Tensor? bias=None, int[#] stride=1, int[#] padding=0"
_WINDOW = "int[#] kernel_size, int[#] stride=[], int[#] padding=0"
_MAX = f"Tensor x, {_WINDOW}, int[#] dilation=1, bool ceil_mode=False"
_AFFINE = "Tensor? weight=None, Tensor? bias=None, float eps=1e-05, float? slope=None"


def _conv(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    if weight.dim() != x.dim() or weight.dtype != x.dtype:
        raise ValueError(
            f"weight must have x's {x.dim()} axes and type {x.dtype}, not {weight.dim()} and {weight.dtype}"
        )
    return steps.conv(x, weight, bias, op=op, **options)


def _pool(op: str, x: Tensor, **options: Any) -> Any:
    if "kernel_size" in options:
        options |= {"kernel": options.pop("kernel_size"), "stride": options["stride"] or None}
    if "size" in options:
        options["window"] = options.pop("size")
    return steps.pool(x, op=op.removesuffix("_with_indices"), indices=op.endswith("indices"), **options)


def _norm(op: str, x: Tensor, weight: Any, bias: Any, num_groups: int | None = None, **fields: Any) -> Tensor:
    groups = x.shape[1] if num_groups is None else num_groups
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"num_groups must divide x's {x.shape[1]} channels, and {groups} does not")
    if x.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"x must be float32 or float64, not {x.dtype}")
    return steps.normalize(x, weight, bias, groups=int(groups), **fields)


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
    "adaptive_avg_pool#d": ("Tensor x, int[#] output_size", _pool),
    "adaptive_max_pool#d": ("Tensor x, int[#] output_size", _pool),
}
for _rank in (1, 2, 3):
    for _name, (_arguments, _run) in _IN_EACH_RANK.items():
        _define(
            _name.replace("#", str(_rank)), _arguments.replace("#", str(_rank)), _run, range(_rank, _rank + 1)
        )
_define("lrn", "Tensor x, int size, float alpha=0.0001, float beta=0.75, float k=1.0", _pool, range(1, 4))
_define("instance_norm", f"Tensor x, {_AFFINE}", _norm, range(1, 4))
_define("group_norm", f"Tensor x, int num_groups, {_AFFINE}", _norm, range(1, 4))
