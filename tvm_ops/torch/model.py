"""A model that runs on our kernels."""

import copy
import functools
import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from tvm_ops.graph.options import Options
from tvm_ops.torch.capture.entry import bypassed, enter

Model = TypeVar("Model", bound=nn.Module)


class Optimized:
    """Mixed into the model's class. An instance shares the model's __dict__, and so all of its state."""

    __slots__ = ()
    _tvm_ops_original: ClassVar[Any]
    _tvm_ops_options: ClassVar[Options]

    def __prepare_scriptable__(self) -> nn.Module:
        plain = unoptimized(self)
        return getattr(plain, "__prepare_scriptable__", lambda: plain)()

    def __copy__(self) -> nn.Module:
        return optimize(copy.copy(unoptimized(self)), **vars(self._tvm_ops_options))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        twin = copy.deepcopy(unoptimized(self), memo)
        return optimize(twin, **vars(self._tvm_ops_options))

    def __reduce_ex__(self, protocol: Any) -> Any:
        restore: Any = optimize
        model: Any = unoptimized(self)
        if isinstance(model, torch.jit.ScriptModule):  # which PyTorch does not pickle
            torch.jit.save(model, saved := io.BytesIO())
            restore, model = optimize_saved_script, saved.getvalue()
        if self._tvm_ops_options != Options():
            restore = functools.partial(restore, **vars(self._tvm_ops_options))
        return restore, (model,)


def _sharing_state(kind: Any, model: Any) -> Any:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", model.__dict__)
    return twin


def unoptimized(model: Any) -> Any:
    """The model as it was before `optimize`, with the same state."""
    return _sharing_state(model._tvm_ops_original, model) if isinstance(model, Optimized) else model


def _entering(method: Callable[..., Any], options: Options) -> Callable[..., Any]:
    @functools.wraps(method)
    def entering(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or bypassed.model is self:
            return method(self, *args, **kwargs)
        return enter(self, method, (self, *args), kwargs, options)

    return entering


class _BoundScript:
    """A TorchScript method of an optimised model. It still has its graph and its code."""

    def __init__(self, model: Any, method: Any) -> None:
        self._model, self._method = model, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return enter(self._model, self._method, args, kwargs, self._model._tvm_ops_options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._method, name)


def _script_method(name: str) -> property:
    """TorchScript keeps each method in the shared __dict__, where only a property comes before it."""

    def bound(model: Any) -> _BoundScript:
        return _BoundScript(model, getattr(unoptimized(model), name))

    return property(bound, lambda model, method: vars(model).__setitem__(name, method))


@functools.cache
def _optimized_class(original: Any, scripts: tuple[str, ...] | None, options: Options) -> Any:
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return original.__call__(self, *args, **kwargs)  # looked up late, since tracers replace it

    members: dict[str, Any] = {"__call__": _entering(call, options)}
    if scripts is not None:
        members |= {name: _script_method(name) for name in scripts if not name.startswith("__")}
    else:
        for name in {*dir(original)} - {*dir(nn.Module)} | {"forward"}:
            if not name.startswith("__") and inspect.isfunction(
                method := inspect.getattr_static(original, name)
            ):
                members[name] = _entering(method, options)
    # The original is the first base, so that a lazy module can still assign its __class__.
    members |= {name: method for name, method in vars(Optimized).items() if inspect.isfunction(method)}
    members |= {"_tvm_ops_original": original, "_tvm_ops_options": options, "__slots__": ()}
    members |= {"__module__": original.__module__, "__doc__": original.__doc__}
    # Not through the metaclass's __init__, with which TorchScript would compile the class.
    return type.__new__(type(original), original.__name__, (original, Optimized), members)


def optimize(model: Model, *, algorithm: str = "auto", precision: str | None = None) -> Model:
    """The model running on tvm-ops kernels, for inference and training.

    The result is an instance of the model's class that shares all of its state: parameters, buffers,
    hooks and the training flag. `model` itself still runs on PyTorch. With algorithm="direct", no layer
    uses Winograd's algorithm. With precision="half" convolutions may multiply in 16 bits, as they do under
    autocast unless it is "single".
    """
    options = Options.checked(algorithm, precision)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, Optimized):
        options = options.within(model._tvm_ops_options)
        if options == model._tvm_ops_options:
            return model
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("optimize the model first, then wrap the result in DistributedDataParallel")
    original: Any = type(unoptimized(model))
    scripts = tuple(model._c._method_names()) if isinstance(model, torch.jit.ScriptModule) else None
    return _sharing_state(_optimized_class(original, scripts, options), model)


def optimize_saved_script(saved: bytes, algorithm: str = "auto", precision: str | None = None) -> nn.Module:
    """Pickles name this function and `optimize`, so both stay in this module."""
    return optimize(torch.jit.load(io.BytesIO(saved)), algorithm=algorithm, precision=precision)


def backend(module: nn.Module, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend that torch.compile(model, backend="tvm_ops") uses."""
    return lambda *inputs: enter(None, module.forward, inputs, {})
