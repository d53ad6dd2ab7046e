"""Tensors that lie channels last in memory, though PyTorch would have made them contiguous."""

import time
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tvm_ops.graph.network import PLANAR
from tvm_ops.torch.launch import conformed
from tvm_ops.torch.tensors import form_of, needs_grad, strides_in, volume_operand
from tvm_ops.torch.trail import Ran


@dataclass(slots=True)
class _Mark:
    revealed: bool = False


class _Alias(Function):
    """Unlike a view, its result does not keep its input alive."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mark: _Mark) -> Tensor:
        ctx.mark = mark
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.contiguous() if ctx.mark.revealed else grad, None  # whoever has seen x may see this


class Disguises:
    """Their values and histories are right. Each gets PyTorch's strides before any code can tell."""

    def __init__(self, trail: list[Ran]) -> None:
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._marks: dict[int, _Mark] = {}
        self._trail = trail

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def add(self, tensor: Tensor) -> bool:
        """Returns whether it needs a disguise."""
        if needed := tensor.stride() != strides_in(PLANAR, tensor.shape):
            self._tensors[id(tensor)], self._marks[id(tensor)] = tensor, _Mark()
        return needed

    def hand_over(self, tensor: Tensor, view: Tensor) -> None:
        """To the only view of it, with which a subclass has wrapped it."""
        self._tensors[id(view)], self._marks[id(view)] = view, self._marks.pop(id(tensor))
        del self._tensors[id(tensor)]

    def alias(self, x: Tensor) -> Tensor:
        """For autograd to save in place of x, which may then die without ever being revealed."""
        return _Alias.apply(x, self._marks[id(x)] if x in self else _Mark()) if needs_grad(x) else x.detach()

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        return strides_in(PLANAR, tensor.shape) if tensor in self else tensor.stride()

    def reveal(self, tensor: Tensor) -> None:
        """Swaps its memory for a contiguous copy. It stays the same object, with the same history."""
        if tensor not in self:
            return
        ran, start = Ran("reorder", tensor.shape, ()), time.perf_counter()
        with torch.inference_mode(tensor.is_inference()):
            copy = tensor.detach()
            if not copy.is_contiguous() and 3 <= copy.dim() <= 5 and copy.is_floating_point():
                copy = conformed(
                    copy, form_of(replace(volume_operand(copy), layout=PLANAR), copy.dim() - 2), ran
                )
            copy = copy.contiguous().as_strided(copy.shape, strides_in(PLANAR, copy.shape))
            if tensor._base is not None:
                tensor._base.data = copy
            tensor.data = copy
        del self._tensors[id(tensor)]
        self._marks.pop(id(tensor)).revealed = True
        ran.seconds, ran.reason = (
            time.perf_counter() - start,
            None if ran.algorithms else "it is a small copy",
        )
        self._trail.append(ran)

    def reveal_all(self) -> None:
        for tensor in list(self._tensors.values()):
            self.reveal(tensor)
