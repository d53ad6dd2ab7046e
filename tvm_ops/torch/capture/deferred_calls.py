"""Calls of PyTorch's that wait, since a later kernel of ours may never need their large results."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvm_ops.graph.network import PLANAR
from tvm_ops.torch import internals
from tvm_ops.torch.capture.huge_pages import large_result
from tvm_ops.torch.runtime.events import Event
from tvm_ops.torch.runtime.tensors import strides_in

_NEEDED = "its result is needed, and not only by attention"


class DeferredCall(NamedTuple):
    """Its result is contiguous. Its tensors are copies, or the results of other deferred calls."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    meaning: Any  # what a kernel can take in the result's place
    shape: Sequence[int]
    dtype: Any = None  # it must be known when the call is added


class _Waiting(NamedTuple):
    call: DeferredCall
    placeholder: "weakref.ref[Tensor]"
    with_grad: bool
    inference: bool
    autocast: bool  # to bfloat16


class DeferredCalls:
    """A call is forgotten when its placeholder dies."""

    def __init__(self, events: list[Event]) -> None:
        self._waiting: dict[int, _Waiting] = {}  # by the placeholder's id, in the order of the calls
        self._events = events

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self._waiting

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def meaning(self, tensor: Any) -> Any:
        """None for a tensor that is stored."""
        return found.call.meaning if (found := self._waiting.get(id(tensor))) else None

    def add(self, call: DeferredCall) -> Tensor:
        shape = tuple(call.shape)
        result = internals.placeholder(shape, strides_in(PLANAR, shape), call.dtype)
        key, drop = id(result), self._waiting.pop
        reference = weakref.ref(result, lambda _: drop(key, None))
        self._waiting[key] = _Waiting(
            call,
            reference,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )
        return result

    def materialize(self, tensors: Sequence[Tensor]) -> None:
        """If one of these waits, all calls run: whoever gets it could write to what a later call reads."""
        if self._waiting and any(each in self for each in tensors):
            self.materialize_all()

    def materialize_all(self) -> None:
        """An interrupted call can be repeated."""
        try:
            for key in list(self._waiting):
                self._run(key)
        except RuntimeError:
            self._waiting.clear()  # it would fail again. The placeholders raise if they are read
            raise

    def _run(self, key: int) -> None:
        if not (waiting := self._waiting.get(key)) or (placeholder := waiting.placeholder()) is None:
            return
        function, arguments = waiting.call[:2]
        start = time.perf_counter()
        with internals.without_subclasses(), internals.inference_mode(waiting.inference):
            torch.set_grad_enabled(waiting.with_grad)
            with torch.autocast("cpu", torch.bfloat16, enabled=waiting.autocast):
                real = large_result(function.__name__, arguments, {})
                real = function(*arguments) if real is None else real
            if type(placeholder) is not Tensor:  # PyTorch wraps a subclass's result in a view
                real = real.as_subclass(Tensor)
        self._events.append(Event(function.__name__, real.shape, (), _NEEDED, time.perf_counter() - start))
        internals.check_unheld(placeholder)
        del self._waiting[key]
        internals.swap_impl(placeholder, real)
