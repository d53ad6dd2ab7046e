"""PyTorch tensors as the operands of kernels."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tvm_ops.graph.network import CHANNELS_LAST, PLANAR
from tvm_ops.machine.system import advise_huge_pages
from tvm_ops.problem.axes import in_3d
from tvm_ops.problem.base import Operand
from tvm_ops.runtime import memory
from tvm_ops.torch.runtime import arena

PLAIN = {Tensor, torch.nn.Parameter}  # the types whose memory can be read
_HUGE_PAGES_FROM_BYTES = 4 << 20  # as in NumPy


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def is_readable(tensor: Any) -> bool:
    """Whether it is a tensor whose values lie in the CPU's memory, by its strides."""
    if type(tensor) not in PLAIN and not (isinstance(tensor, Tensor) and has_storage(type(tensor))):
        return False
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_neg() and not tensor.is_nested


def has_storage(kind: type) -> bool:
    """A subclass that handles operators by itself may have none."""
    return getattr(kind, "__torch_dispatch__", None) is Tensor.__torch_dispatch__


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += tensors_in(value.values() if isinstance(value, dict) else value)
    return found


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """`order` lists the axes, slowest first."""
    steps = {axis: math.prod(shape[inner] for inner in order[at + 1 :]) for at, axis in enumerate(order)}
    return tuple(steps[axis] for axis in range(len(shape)))


@functools.lru_cache(4096)
def strides_in(layout: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those that PyTorch gives a new tensor."""
    return _dense_strides(shape, range(len(shape)) if layout == PLANAR else (0, *range(2, len(shape)), 1))


@functools.lru_cache(4096)
def _same_order(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Shape and strides. Symbolic ones are fixed at their values, since each problem is for one shape."""
    if type(tensor) in PLAIN:
        return tensor.shape, tensor.stride()
    return tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))


@functools.lru_cache(4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> str | None:
    layouts = (PLANAR, CHANNELS_LAST) if len(shape) > 2 else (PLANAR,)
    return next((each for each in layouts if _same_order(shape, strides, strides_in(each, shape))), None)


def layout_of(tensor: Tensor) -> str | None:
    """PLANAR for a tensor that is dense in both layouts, and None for one that is so in neither."""
    return _layout(*_geometry(tensor))


def shape_in_3d(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:2], *in_3d(tuple(shape[2:]), 1))


def channels_second(values: Sequence[int], batch: int = 1) -> tuple[int, ...]:
    """The sizes or strides of a tensor whose channels come last, as a volume's. A matrix gains a `batch`."""
    return (batch, *values[::-1]) if len(values) == 2 else (values[0], values[-1], *values[1:-1])


def channels_last(values: Sequence[int], axes: int) -> tuple[int, ...]:
    """The inverse of `channels_second`, for a tensor of that many axes."""
    return (values[0], *values[2:], values[1])[-axes:]


def as_volume(x: Tensor) -> Tensor:
    """A view of a tensor whose channels come last."""
    return x.as_strided(channels_second(x.shape), channels_second(x.stride(), x.numel()))


def volume_operand(x: Tensor) -> Operand:
    return Operand("x", shape_in_3d(_geometry(x)[0]), dtype_name(x.dtype), layout_of(x) or PLANAR)


def weight_operand(weight: Tensor) -> Operand:
    order = "ODHWI" if layout_of(weight) == CHANNELS_LAST else "OIDHW"
    return Operand("weight", shape_in_3d(_geometry(weight)[0]), dtype_name(weight.dtype), order)


class TensorSpec:
    """An operand's shape, strides and type. A volume or weight keeps only its last `rank` spatial axes."""

    def __init__(self, operand: Operand, rank: int) -> None:
        self.operand, self.dtype = operand, getattr(torch, operand.dtype)
        letters = "OIDHW" if "O" in operand.layout else "NCDHW"
        order = [letters.index(letter) for letter in operand.layout] or range(len(operand.shape))
        kept = [axis for axis in range(len(operand.shape)) if not 2 <= axis < 5 - rank]
        strides = _dense_strides(operand.shape, order)
        self.shape = tuple(operand.shape[axis] for axis in kept)
        self.strides = tuple(strides[axis] for axis in kept)
        self.nbytes = operand.nbytes
        self._byte_strides = [stride * self.dtype.itemsize for stride in self.strides]

    def matches(self, tensor: Tensor) -> bool:
        ordered = _same_order(*_geometry(tensor), self.strides)
        return ordered and tensor.dtype == self.dtype and not tensor.is_neg()

    def empty(self, device: Any = "cpu") -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def resizable(self) -> Tensor:
        """For a result that the model's code will get, and may resize: only PyTorch's own memory can be."""
        tensor = self.empty()
        if self.nbytes >= _HUGE_PAGES_FROM_BYTES:
            advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def empty_in_arena(self) -> Tensor:
        """On memory that is already mapped. It is not a view, which autograd would forbid writing to."""
        if self.nbytes < memory.POOLED_FROM_BYTES:
            return self.empty()
        is_bfloat16 = self.dtype == torch.bfloat16  # which torch.from_numpy does not know
        stored = "int16" if is_bfloat16 else self.operand.dtype
        array: Any = np.ndarray(self.shape, stored, arena.allocate(self.nbytes), 0, self._byte_strides)
        return torch.from_numpy(array).view(self.dtype).detach() if is_bfloat16 else torch.from_numpy(array)


spec_of = functools.lru_cache(4096)(TensorSpec)


def volume_spec(x: Tensor, layout: str, dtype: torch.dtype | None = None) -> TensorSpec:
    """Of a copy in that layout and type."""
    return spec_of(Operand("x", shape_in_3d(x.shape), dtype_name(dtype or x.dtype), layout), x.dim() - 2)
