"""How a call of a model comes to run in a session."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from tvm_ops.torch import internals
from tvm_ops.torch.capture import exact_convolutions
from tvm_ops.torch.capture.events import Ran, listener
from tvm_ops.torch.capture.session import Session, listening
from tvm_ops.torch.tensors import tensors_in

_SMALL_IMAGE_CELLS = 1 << 16  # on fewer, watching a 1D or 2D network costs more than its layers can gain


class Notes:
    """What we know of a model. Its layers are looked at once, since they only decide whether we watch."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        with internals.without_modes():
            self.convolves = any(isinstance(each, nn.Conv3d | nn.ConvTranspose3d) for each in modules) or any(
                not nn.parameter.is_lazy(each) and each.dim() == 5 for each in _weights(model)
            )
        self.holds_compiled = any("_orig_mod" in each._modules for each in modules)
        self.last_run: list[Ran] | None = None


def _weights(model: nn.Module) -> list[Tensor]:
    """Those of a frozen script are constants of its graph."""
    parameters = list(model.parameters())
    if parameters or not isinstance(model, ScriptModule) or not model._c._has_method("forward"):
        return parameters
    constants = (node.output() for node in model.graph.findAllNodes("prim::Constant"))
    return [each.toIValue() for each in constants if each.type().kind() == "TensorType"]


_notes: dict[int, Notes] = {}  # by id, since a model may define equality


def notes_on(model: nn.Module) -> Notes:
    if (found := _notes.get(id(model))) is None:
        found = _notes[id(model)] = Notes(model)
        weakref.finalize(model, _notes.pop, id(model), None).atexit = False
    return found


class _PassedOver(threading.local):
    """The model whose call this thread leaves to PyTorch, so that its methods need not ask again."""

    model: nn.Module | None = None


passed_over = _PassedOver()


def _why_not_watch(notes: Notes | None, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if notes and not notes.convolves:
        shapes = [each.shape for each in tensors_in((*args, *kwargs.values())) if not each.is_nested]
        if shapes and all([len(shape) < 5 and shape.numel() < _SMALL_IMAGE_CELLS for shape in shapes]):
            return "it has no 3D convolution and its input is small, so there is too little to gain"
    if notes and notes.holds_compiled:
        return "it holds a module from torch.compile"
    return (
        "another function mode is watching PyTorch's functions" if internals.is_function_watched() else None
    )


def _announced(call: Callable[..., Any]) -> Callable[..., Any]:
    def announcing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not listening():
            return call(self, *args, **kwargs)
        return torch.overrides.handle_torch_function(self, tensors_in((args, kwargs)), *args, **kwargs)

    return announcing


@functools.cache
def _announce_scripts() -> None:
    """So that we can run a script, which tells no mode. Outside a session the wrappers do nothing."""
    for kind in internals.SCRIPT_CALLABLES:
        kind.__call__ = _announced(kind.__call__)


def enter(
    model: nn.Module | None,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    algorithm: str = "auto",
) -> Any:
    """function(*args, **kwargs) on our kernels, with what ran booked to `model`."""
    if algorithm != "auto":
        with exact_convolutions.algorithm(algorithm):
            return enter(model, function, args, kwargs)
    notes = None if model is None else notes_on(model)
    if session := listening():
        result, trail = function(*args, **kwargs), session.trail
    elif reason := _why_not_watch(notes, args, kwargs):
        outer, passed_over.model = passed_over.model, model
        try:
            result, trail = function(*args, **kwargs), [Ran("model", (), (), reason)]
        finally:
            passed_over.model = outer
    else:
        _announce_scripts()
        trail = (own := Session()).trail
        result = own.run(function, args, kwargs)
    if notes and (trail or session):
        notes.last_run = trail
    if not session and (heard := listener.get()) is not None:
        heard += trail
    return result
