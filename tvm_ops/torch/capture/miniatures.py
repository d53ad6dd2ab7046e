"""Learns a result's type and strides by calling PyTorch's function on tiny tensors that are laid out alike.

Each size becomes a prime of its own, so the factors of a tiny stride tell which sizes make the real one.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tvm_ops.torch.capture.calls import DeclinedError

_PRIMES = (3, 5, 7, 11, 13, 17, 19)
_GAP = 2  # stands for any room between the steps of an axis
_UNKNOWN = "we cannot tell the strides that PyTorch gives its result"


def result_dtype(function: Callable[..., Tensor], *arguments: Any) -> torch.dtype:
    """Raises DeclinedError where PyTorch refuses their types."""

    def one_cell(x: Tensor) -> Tensor:
        return torch.zeros([1] * x.dim(), dtype=x.dtype, device="cpu")

    return _called(
        function, [one_cell(each) if isinstance(each, Tensor) else each for each in arguments]
    ).dtype


def result_form(
    function: Callable[..., Tensor], *tensors: Tensor | None
) -> tuple[tuple[int, ...], torch.dtype]:
    """Its strides and its type. Raises DeclinedError, as it does where PyTorch refuses the call."""
    sizes = {size for each in tensors if each is not None for size in each.shape} - {1}
    if len(sizes) > len(_PRIMES):
        raise DeclinedError(_UNKNOWN)
    primes = dict(zip(sorted(sizes), _PRIMES, strict=False))
    result = _called(function, [None if each is None else _miniature(each, primes) for each in tensors])
    return tuple(_full_size(stride, primes) for stride in result.stride()), result.dtype


def _called(function: Callable[..., Tensor], arguments: list[Any]) -> Tensor:
    try:
        return function(*arguments)
    except (RuntimeError, TypeError, ValueError):
        raise DeclinedError("PyTorch refuses its arguments") from None


def _miniature(x: Tensor, primes: Mapping[int, int]) -> Tensor:
    strides, span, small_span = [0] * x.dim(), 1, 1
    for stride, size, axis in sorted(zip(x.stride(), x.shape, range(x.dim()), strict=True)):
        if stride:
            strides[axis] = small_span * (1 if stride == span else _GAP)
        if stride and size > 1:
            span, small_span = stride * size, strides[axis] * primes[size]
    shape = [primes.get(size, 1) for size in x.shape]
    memory = torch.zeros(small_span, dtype=x.dtype, device="cpu")
    return memory.as_strided(shape, strides).detach().requires_grad_(x.requires_grad)


def _full_size(stride: int, primes: Mapping[int, int]) -> int:
    found = 1
    for size, prime in primes.items():
        while stride and stride % prime == 0:
            stride, found = stride // prime, found * size
    if stride != 1:
        raise DeclinedError(_UNKNOWN)
    return found
