"""Computed results that keep our layout and memory, behind placeholders with PyTorch's strides."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tvm_ops.graph.network import CHANNELS_LAST, PLANAR
from tvm_ops.torch import internals
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.launch import converted
from tvm_ops.torch.runtime.tensors import needs_grad, volume_spec


@dataclass(slots=True)
class LayoutState:
    """It outlives a lazy layout, to tell the backward pass whether the model's code has had the tensor."""

    materialized: bool = False


@dataclass(slots=True)
class _LazyLayout:
    placeholder: "weakref.ref[Tensor]"
    real: Tensor
    made_with_grad: bool
    state: LayoutState = field(default_factory=LayoutState)
    readers: list[tuple[Tensor, Any]] = field(default_factory=list)  # an alias, and the node that saves it


class _Alias(Function):
    """Unlike a view, its result does not keep its input alive."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, state: LayoutState) -> Tensor:
        ctx.state = state
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.contiguous() if ctx.state.materialized else grad, None  # whoever has seen x may see this


def _follow(alias: Tensor, node: Any, tensor: Tensor) -> None:
    """Has the node read what the tensor holds by then, as if it had saved that and not the alias."""
    alias.data, alias.source, saved = tensor.data, tensor, weakref.ref(alias)  # type: ignore[attr-defined]

    def refresh(_: Any) -> None:
        if (found := saved()) is not None:
            internals.fix_weakref(found)
            with internals.without_modes(), internals.without_transforms():
                found.data = found.source.data  # type: ignore[attr-defined]

    node.register_prehook(refresh)


def _refill(saved: Tensor, shown: Tensor, _: Any) -> None:
    with internals.without_modes(), internals.without_transforms():
        saved.copy_(shown)


class LazyLayouts:
    """A real tensor has the values and the history. Materialising puts it in its placeholder's place."""

    def __init__(self, events: list[Event]) -> None:
        self._layouts: dict[int, _LazyLayout] = {}  # by the placeholder's id
        self._events = events

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._layouts

    def __bool__(self) -> bool:
        return bool(self._layouts)

    def add(self, placeholder: Tensor, real: Tensor, made_with_grad: bool) -> None:
        key, drop = id(placeholder), self._layouts.pop
        reference = weakref.ref(placeholder, lambda _: drop(key, None))
        self._layouts[key] = _LazyLayout(reference, real, made_with_grad)

    def real(self, tensor: Tensor) -> Tensor:
        return found.real if (found := self._layouts.get(id(tensor))) else tensor

    def state(self, tensor: Tensor) -> LayoutState:
        return found.state if (found := self._layouts.get(id(tensor))) else LayoutState(True)

    def call(
        self, function: Callable[[list[Any]], Any], operands: Sequence[Any], aliased: Sequence[bool]
    ) -> Any:
        """function(operands) on real tensors. Its result is a tensor, or a tuple that starts with one.

        Autograd saves an alias in place of an `aliased` operand, which may then die unmaterialised.
        """
        given = [
            self._alias(each) if flag else self.real(each)
            for each, flag in zip(operands, aliased, strict=True)
        ]
        result = function(given)
        if node := (result[0] if isinstance(result, tuple) else result).grad_fn:
            for operand, alias, flag in zip(operands, given, aliased, strict=True):
                if flag and operand in self:
                    self._layouts[id(operand)].readers.append((alias, node))
                elif flag:
                    _follow(alias, node, operand)
        return result

    def _alias(self, x: Tensor) -> Tensor:
        real = self.real(x)
        if not needs_grad(real):
            return real.detach()
        return _Alias.apply(real, self.state(x) if x.is_contiguous() else LayoutState())

    def materialize(self, tensor: Tensor) -> None:
        """It stays the same object, and becomes what PyTorch would have made."""
        if not (lazy := self._layouts.get(id(tensor))):
            return
        real = lazy.real
        with internals.inference_mode(real.is_inference()):
            if real.stride() != tensor.stride() or not real.untyped_storage().resizable():
                self._move(lazy, tensor)
            lazy.state.materialized = True
            # PyTorch wraps a subclass's result in a view. One made now would miss earlier readers' gradients.
            if type(tensor) is not Tensor and not (real.requires_grad and lazy.readers):
                with torch.set_grad_enabled(lazy.made_with_grad or real.requires_grad):
                    real = real.as_subclass(Tensor)
            internals.check_unheld(tensor)
            del self._layouts[id(tensor)]
            internals.swap_impl(tensor, real)
            for alias, node in lazy.readers:
                _follow(alias, node, tensor)

    def _move(self, lazy: _LazyLayout, placeholder: Tensor) -> None:
        """Into memory of PyTorch's, with the placeholder's strides."""
        event, start = Event("reorder", placeholder.shape, ()), time.perf_counter()
        real, old = lazy.real, lazy.real.data
        if 3 <= old.dim() <= 5 and old.is_floating_point():
            layout = PLANAR if placeholder.is_contiguous() else CHANNELS_LAST
            new = converted(old, volume_spec(old, layout), event, resizable=True)
        else:
            new = old.contiguous()
        if not new.untyped_storage().resizable():
            new = new.clone()
        copied = new is not old
        real.data = new = new.as_strided(old.shape, placeholder.stride())
        for alias, _ in lazy.readers:
            alias.data = new
        if copied and real.grad_fn and internals.has_aliases(old):  # its node has saved it, out of our reach
            real.grad_fn.register_prehook(functools.partial(_refill, old, new))
        event.seconds = time.perf_counter() - start
        event.reason = None if event.algorithms else "it is a small copy"
        if copied:
            self._events.append(event)

    def materialize_all(self) -> None:
        for lazy in list(self._layouts.values()):
            if (tensor := lazy.placeholder()) is not None:
                self.materialize(tensor)
