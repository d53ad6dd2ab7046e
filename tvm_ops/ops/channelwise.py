"""Local response normalisation and reordering. docs/api.md describes the options."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.ops.call import Arrays, Request, call, public
from tvm_ops.ops.volume import Volume
from tvm_ops.problem import arguments
from tvm_ops.problem.arguments import FLOATS
from tvm_ops.problem.base import CHANNEL_BLOCKS, ITEM_BYTES
from tvm_ops.workloads.channelwise import LrnLayer, ReorderLayer


def _volume_of(x: np.ndarray, name: str, layout: Any, dtypes: Any) -> Volume:
    """x at whatever rank it has. `name` is the layout's argument."""
    if x.dtype.name not in dtypes:
        raise TypeError(f"x has type {x.dtype}; expected one of {', '.join(dtypes)}")
    rank = x.ndim - 2 - any(map(str.isdigit, arguments.text(name, layout)))
    if rank < 0:
        raise ValueError(
            f"x has shape {x.shape}; expected at least {x.ndim - rank} axes, for layout {layout}"
        )
    return Volume.of("x", x, rank, arguments.layout_of(name, layout, min(rank, 3)))


def _layer_fields(x: Volume, out_dtype: str) -> dict[str, Any]:
    """A layer has one to three spatial axes, so any before the last two become one."""
    size = x.size if 1 <= len(x.size) <= 3 else (math.prod(x.size[:-2]), *x.size[-2:])
    return x.fields | {"size": size, "out_dtype": None if out_dtype == x.dtype else out_dtype}


def _resolve_lrn(
    arrays: Arrays, which: str, layout: Any, out_dtype: Any, size: Any, fields: dict[str, Any]
) -> list[Request]:
    x = _volume_of(arrays["x"], "layout", layout, FLOATS)
    if "grad_output" in arrays:
        x.check_shape("grad_output", arrays["grad_output"].shape)
        arguments.check_mixable(x=x.dtype, grad_output=arrays["grad_output"].dtype.name)
        out_dtype = arrays["grad_output"].dtype.name
    out_dtype = x.dtype if out_dtype is None else arguments.dtype_of("out_dtype", out_dtype, FLOATS)
    window = arguments.integer("size", size, 1, arguments.MAX_WINDOW)
    layer = LrnLayer(op="lrn", window=window, **_layer_fields(x, out_dtype), **fields)
    y = replace(x, dtype=out_dtype)
    return [Request.of(layer, which, {"x": x.form, "y": y.form})]


@public
def lrn(
    x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto",
    out_dtype: Any = None, out: Any = None,
) -> np.ndarray:  # fmt: skip
    """x * (k + alpha / size * sum of x ** 2 over `size` channels) ** -beta, as PyTorch's."""
    fields = {"alpha": alpha, "beta": beta, "k": k, "algorithm": algorithm}
    return call(_resolve_lrn, {"x": x, "out": out}, backend, "forward", layout, out_dtype, size, fields)


@public
def lrn_backward(
    grad_output: Any, x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *,
    layout: str = "NCDHW", algorithm: str = "auto", backend: str = "auto", out: Any = None,
) -> np.ndarray:  # fmt: skip
    """The gradient of `lrn`, with x's type and order."""
    fields = {"alpha": alpha, "beta": beta, "k": k, "algorithm": algorithm}
    arrays = {"grad_output": grad_output, "x": x, "out": out}
    return call(_resolve_lrn, arrays, backend, "data", layout, None, size, fields)


def _resolve_reorder(arrays: Arrays, src: Any, dst: Any, channels: Any, out_dtype: Any) -> list[Request]:
    x = _volume_of(arrays["x"], "src", src, ITEM_BYTES)
    if channels is not None:
        fewest = x.channels - CHANNEL_BLOCKS.get(x.layout, 1) + 1
        x = replace(x, channels=arguments.integer("channels", channels, fewest, x.channels))
    dst = arguments.layout_of("dst", dst, min(len(x.size), 3))
    out_dtype = x.dtype if out_dtype is None else arguments.dtype_of("out_dtype", out_dtype, ITEM_BYTES)
    layer = ReorderLayer(op="reorder", out_layout=dst, **_layer_fields(x, out_dtype))
    y = replace(x, layout=dst, order=dst, dtype=out_dtype)
    return [Request.of(layer, "forward", {"x": x.form, "y": y.form})]


@public
def reorder(
    x: Any, src: str, dst: str, *, channels: int | None = None, out_dtype: Any = None, out: Any = None
) -> np.ndarray:
    """A C-ordered copy of x, whose axes are in layout `src`, with its axes in layout `dst`.

    Zeros fill up the last block of a blocked result. `channels` drops them from a blocked x again.
    """
    return call(_resolve_reorder, {"x": x, "out": out}, "tvm", src, dst, channels, out_dtype)
