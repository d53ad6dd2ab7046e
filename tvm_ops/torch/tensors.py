"""PyTorch tensors as the operands of kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tvm_ops.problem.base import Operand
from tvm_ops.runtime import memory

PLANAR, CHANNELS_LAST = "NCDHW", "NDHWC"


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """`order` lists the axes, slowest first."""
    steps = {axis: math.prod(shape[inner] for inner in order[at + 1 :]) for at, axis in enumerate(order)}
    return tuple(steps[axis] for axis in range(len(shape)))


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    found = tensor.stride()
    return found == strides or all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, found, strides, strict=True)
    )


def layout_of(tensor: Tensor, otherwise: str = PLANAR) -> str:
    """`otherwise` is for a tensor that is dense in both layouts, or in neither."""
    last = has_strides(tensor, dense_strides(tensor.shape, (0, *range(2, tensor.dim()), 1)))
    return otherwise if last == tensor.is_contiguous() else CHANNELS_LAST if last else PLANAR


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

    def holds(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and has_strides(tensor, self.strides) and not tensor.is_neg()

    def fresh(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")

    def pooled(self) -> Tensor:
        """On memory that is already mapped. It is not a view, which autograd would forbid writing to."""
        if self.nbytes < memory.POOLED_FROM_BYTES or self.dtype == torch.bfloat16:
            return self.fresh()
        steps: Any = [stride * self.dtype.itemsize for stride in self.strides]
        return torch.from_numpy(
            np.ndarray(self.shape, self.operand.dtype, memory.allocate(self.nbytes), 0, steps)
        )
