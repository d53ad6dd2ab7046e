"""A result that has its shape, strides and type, but is not yet computed."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tvm_ops.torch import internals


@dataclass(slots=True)
class _State:
    watch: Any  # a weak reference, which drops this state with the tensor
    demand: Callable[[Tensor], None] | None  # computes it
    real: Tensor | None = None


_states: dict[int, _State] = {}  # by id, since subclasses copy each other's attributes


class Deferred(Tensor):
    """Once computed, it turns into an ordinary tensor. If C++ or a weak reference holds it just then, it
    cannot, and forwards to one instead. A session sees nearly every use first; these methods catch the rest.
    """

    becomes: ClassVar[type] = Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        owners: dict[int, Tensor] = {}

        def unwrapped(tensor: Tensor) -> Tensor:
            with internals.without_subclasses():
                real = _real(tensor)
                real = tensor if tensor.requires_grad else real  # a custom function has given it a history
            owners[id(real)] = tensor
            return real

        args, kwargs = tree_map_only(Deferred, unwrapped, (args, kwargs or {}))
        stays = any(key == id(each) and isinstance(each, Deferred) for key, each in owners.items())
        with internals.without_subclasses() if stays else contextlib.nullcontext():
            result = func(*args, **kwargs)
        return owners.get(id(result), result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_subclasses():
            args, kwargs = tree_map_only(Deferred, _real, (args, kwargs or {}))
            return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch tells neither a mode nor a subclass of this call."""
        if self is being_wrapped.tensor:
            self.__class__ = _deferred_kind(cls)
            return self
        with internals.without_subclasses():
            return Tensor.as_subclass(_real(self), cls)


class _BeingWrapped(threading.local):
    """A new result that only a subclass's __torch_function__ holds, so that it needs no second object."""

    tensor: Tensor | None = None


being_wrapped = _BeingWrapped()


@functools.cache
def _deferred_kind(kind: type) -> type:
    return Deferred if kind is Tensor else type(kind.__name__, (Deferred, kind), {"becomes": kind})


def _real(tensor: Tensor) -> Tensor:
    state = _states.get(id(tensor))
    if state and state.demand:
        state.demand(tensor)
    return state.real if state and state.real is not None else tensor


def _remember(tensor: Tensor, demand: Callable[[Tensor], None] | None, real: Tensor | None = None) -> None:
    key, drop = id(tensor), _states.pop
    _states[key] = _State(weakref.ref(tensor, lambda _: drop(key, None)), demand, real)


def defer(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, demand: Callable[[Tensor], None]
) -> Tensor:
    tensor = internals.wrapper(Deferred, shape, strides, dtype)
    _remember(tensor, demand)
    return tensor


def waiting(key: int) -> Tensor | None:
    """The tensor with that id, if it is still alive and not computed."""
    state = _states.get(key)
    return state.watch() if state and state.demand else None


def _become(tensor: Tensor, real: Tensor) -> bool:
    kind, attributes = tensor.becomes, tensor.__dict__
    _states.pop(id(tensor)).watch = None  # PyTorch swaps no tensor that has a weak reference
    try:
        torch.utils.swap_tensors(tensor, real)
    except RuntimeError:
        return False
    tensor.__class__, tensor.__dict__ = kind, attributes
    return True


def fulfil(tensor: Tensor, real: Tensor, conform: Callable[[Tensor], Tensor]) -> bool:
    """Returns whether it has become `real`. If not, it forwards to conform(real)."""
    if _become(tensor, real):
        return True
    real = conform(real)
    real.__class__, real.__dict__ = tensor.becomes, tensor.__dict__
    _remember(tensor, None, real)
    return False


def try_again(key: int) -> bool:
    """Whether the tensor with that id no longer forwards. What held it may have let go."""
    state = _states.get(key)
    if not state or state.real is None:
        return True
    tensor, real = state.watch(), state.real
    if tensor.requires_grad or real.requires_grad:
        return False
    with torch.inference_mode(real.is_inference()):
        if not (became := _become(tensor, real.detach())):
            _remember(tensor, None, real)
    return became
