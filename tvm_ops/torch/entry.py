"""How a call of a model comes to run in a session."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tvm_ops.torch import exactness, internals
from tvm_ops.torch.session import Session, listening
from tvm_ops.torch.tensors import tensors_in
from tvm_ops.torch.trail import Ran, last_runs, listener

_SMALL_IMAGE_CELLS = 1 << 16  # on fewer, watching a 1D or 2D network costs more than its layers can gain

_surveys = WeakIdKeyDictionary()


def survey(model: nn.Module) -> tuple[bool, bool]:
    """Whether it has a 3D convolution's weight, and whether it holds a module from torch.compile."""
    if (found := _surveys.get(model)) is None:
        modules = list(model.modules())
        with internals.without_modes():
            convolves = any(isinstance(each, nn.Conv3d | nn.ConvTranspose3d) for each in modules) or any(
                not nn.parameter.is_lazy(each) and each.dim() == 5 for each in model.parameters()
            )
        found = _surveys[model] = convolves, any("_orig_mod" in each._modules for each in modules)
    return found


def _why_not_watch(model: nn.Module | None, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if internals.is_function_watched():
        return "another function mode is watching PyTorch's functions"
    convolves, compiled = (True, False) if model is None else survey(model)
    if compiled:
        return "it holds a module from torch.compile"
    if not convolves and (tensors := tensors_in((args, kwargs))):
        with internals.without_modes():
            if all(each.dim() < 5 and each.numel() < _SMALL_IMAGE_CELLS for each in tensors):
                return "it has no 3D convolution and its input is small, so there is too little to gain"
    return None


def enter(
    model: nn.Module | None,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    algorithm: str = "auto",
) -> Any:
    """function(*args, **kwargs) on our kernels, with what ran booked to `model`."""
    with contextlib.nullcontext() if algorithm == "auto" else exactness.algorithm(algorithm):
        if session := listening():
            result, trail = function(*args, **kwargs), session.trail
        elif reason := _why_not_watch(model, args, kwargs):
            result, trail = function(*args, **kwargs), [Ran("model", (), (), reason)]
        else:
            trail = (own := Session()).trail
            result = own.run(function, args, kwargs)
    if model is not None and (trail or session):
        last_runs[model] = trail
    if not session and (heard := listener.get()) is not None:
        heard += trail
    return result
