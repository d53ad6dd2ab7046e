"""Puts the large results of PyTorch's own functions on huge pages.

malloc maps each large tensor afresh, and faulting it in 4 KiB at a time takes several times as long as a sum
or a softmax does. Attention makes such tensors by the gigabyte.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tvm_ops.machine.system import advise_huge_pages
from tvm_ops.torch.runtime.tensors import PLAIN, is_readable, needs_grad, tensors_in

LEAST_CELLS = 8 << 20  # of float32; malloc recycles smaller blocks
_Plan = tuple[Sequence[int], tuple[Any, ...]]  # the result's shape, and the arguments of torch's function


def _arithmetic(input: Tensor, other: Tensor) -> _Plan:
    return np.broadcast_shapes(input.shape, other.shape), (input, other)


def _matmul(input: Tensor, other: Tensor) -> _Plan:
    batched = input.dim() > 2 and input.shape[:-2] == other.shape[:-2]  # else the result may be transposed
    return (*input.shape[:-1], other.shape[-1]) if batched else (), (input, other)


def _softmax(input: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 0) -> _Plan:
    return input.shape if dtype is None and type(dim) is int else (), (input, dim)


_PLANS: dict[str, Callable[..., _Plan]] = {
    **dict.fromkeys(("add", "sub", "mul", "div"), _arithmetic), "matmul": _matmul, "softmax": _softmax,
}  # fmt: skip


def large_result(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Of a function of PyTorch's own that is not in place. None if it should be called as it was."""
    tensors = tensors_in((*args, *kwargs.values())) if name in _PLANS else []
    if not tensors or not all(map(_is_ordinary, tensors)):
        return None
    if math.prod([each.numel() for each in tensors]) < LEAST_CELLS:
        return None
    if needs_grad(*tensors) or torch.is_autocast_enabled("cpu"):
        return None
    try:
        shape, arguments = _PLANS[name](*args, **kwargs)
    except (AttributeError, TypeError, ValueError):
        return None
    if math.prod(shape) < LEAST_CELLS:
        return None
    out = torch.empty(math.prod(shape), dtype=torch.float32, device="cpu")
    advise_huge_pages(out.data_ptr(), out.nbytes)
    # Emptied, it keeps its memory, and PyTorch gives it the strides of a new result.
    return getattr(torch, name)(*arguments, out=out.resize_(0))


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and is_readable(tensor) and tensor.dtype == torch.float32
