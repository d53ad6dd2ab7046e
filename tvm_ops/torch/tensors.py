"""PyTorch tensors as the operands of kernels."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tvm_ops.problem.base import Operand
from tvm_ops.runtime import memory
from tvm_ops.torch import arena

PLANAR, CHANNELS_LAST = "NCDHW", "NDHWC"
PLAIN = {Tensor, torch.nn.Parameter}  # the types whose memory can be read


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """`order` lists the axes, slowest first."""
    steps = {axis: math.prod(shape[inner] for inner in order[at + 1 :]) for at, axis in enumerate(order)}
    return tuple(steps[axis] for axis in range(len(shape)))


@functools.lru_cache(4096)
def _same_order(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))


def geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Shape and strides. Symbolic ones are fixed at their values, since each kernel is for one shape."""
    if type(tensor) in PLAIN:
        return tensor.shape, tensor.stride()
    return tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride()))


def has_strides(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    return _same_order(*geometry(tensor), strides)


def layout_of(tensor: Tensor, otherwise: str = PLANAR) -> str:
    """`otherwise` is for a tensor that is dense in both layouts, or in neither."""
    return _layout(*geometry(tensor)) or otherwise


@functools.lru_cache(4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> str | None:
    orders = (range(len(shape)), (0, *range(2, len(shape)), 1))
    planar, last = (_same_order(shape, strides, dense_strides(shape, order)) for order in orders)
    return None if planar == last else PLANAR if planar else CHANNELS_LAST


class Form:
    """The tensor that holds an operand. A volume or weight keeps only its last `rank` spatial axes."""

    def __init__(self, operand: Operand, rank: int) -> None:
        self.operand, self.dtype = operand, getattr(torch, operand.dtype)
        letters = "OIDHW" if "O" in operand.layout else "NCDHW"
        order = [letters.index(letter) for letter in operand.layout] or range(len(operand.shape))
        kept = [axis for axis in range(len(operand.shape)) if not 2 <= axis < 5 - rank]
        strides = dense_strides(operand.shape, order)
        self.shape = tuple(operand.shape[axis] for axis in kept)
        self.strides = tuple(strides[axis] for axis in kept)
        self.nbytes = operand.nbytes
        self._byte_strides = [stride * self.dtype.itemsize for stride in self.strides]

    def holds(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and has_strides(tensor, self.strides) and not tensor.is_neg()

    def fresh(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")

    def pooled(self) -> Tensor:
        """On memory that is already mapped. It is not a view, which autograd would forbid writing to."""
        if self.nbytes < memory.POOLED_FROM_BYTES or self.dtype == torch.bfloat16:
            return self.fresh()
        buffer = arena.allocate(self.nbytes)
        return torch.from_numpy(np.ndarray(self.shape, self.operand.dtype, buffer, 0, self._byte_strides))
