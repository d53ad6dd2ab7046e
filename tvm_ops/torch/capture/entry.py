"""How a call of a model comes to run in a session."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from tvm_ops.dispatch import expect_compiling
from tvm_ops.graph.options import Options
from tvm_ops.runtime import run_report
from tvm_ops.torch import internals
from tvm_ops.torch.capture.session import Session, active_session
from tvm_ops.torch.options import requested, requesting
from tvm_ops.torch.runtime.events import Event, event_log
from tvm_ops.torch.runtime.tensors import tensors_in
from tvm_ops.torch.torchscript import intercept

_SMALL_IMAGE_CELLS = 1 << 16  # on fewer, capturing a 1D or 2D network costs more than its layers can gain
_REPORT_FOLDER = os.environ.get(run_report.FOLDER_VARIABLE)
run_totals = run_report.ProcessTotals(_REPORT_FOLDER) if _REPORT_FOLDER else None


class ModelInfo:
    """What we know of a model. Its layers are looked at once, since they only decide whether we capture."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self.has_conv3d = any(isinstance(each, nn.Conv3d | nn.ConvTranspose3d) for each in modules)
        with internals.without_modes():
            weights = [] if self.has_conv3d else _weights(model)
            self.has_conv3d |= any(not nn.parameter.is_lazy(each) and each.dim() == 5 for each in weights)
        self.holds_compiled = any("_orig_mod" in each._modules for each in modules)
        self.last_run: list[Event] | None = None


def _weights(model: nn.Module) -> list[Tensor]:
    """Those of a frozen script are constants of its graph."""
    parameters = list(model.parameters())
    if parameters or not isinstance(model, ScriptModule) or not model._c._has_method("forward"):
        return parameters
    constants = (node.output() for node in model.graph.findAllNodes("prim::Constant"))
    return [each.toIValue() for each in constants if each.type().kind() == "TensorType"]


_infos: dict[int, ModelInfo] = {}  # by id, since a model may define equality


def model_info(model: nn.Module) -> ModelInfo:
    if (found := _infos.get(id(model))) is None:
        found = _infos[id(model)] = ModelInfo(model)
        weakref.finalize(model, _infos.pop, id(model), None).atexit = False
    return found


class _Bypassed(threading.local):
    """The model whose call this thread leaves to PyTorch, so that its methods need not ask again."""

    model: nn.Module | None = None


bypassed = _Bypassed()


def _bypass_reason(info: ModelInfo | None, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if info and not info.has_conv3d:
        shapes = [each.shape for each in tensors_in((*args, *kwargs.values())) if not each.is_nested]
        if shapes and all([len(shape) < 5 and shape.numel() < _SMALL_IMAGE_CELLS for shape in shapes]):
            return "it has no 3D convolution and its input is small, so there is too little to gain"
    if info and info.holds_compiled:
        return "it holds a module from torch.compile"
    return "another function mode is watching PyTorch's functions" if internals.has_function_mode() else None


def _to_mode(script: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return torch.overrides.handle_torch_function(script, tensors_in((args, kwargs)), *args, **kwargs)


def enter(
    model: nn.Module | None,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options | None = None,
    reason: str | None = None,
) -> Any:
    """function(*args, **kwargs) on our kernels, but for a `reason`. Its events are kept for `model`."""
    if options and (combined := options.within(requested.get())) != requested.get():
        with requesting(combined):
            return enter(model, function, args, kwargs, reason=reason)
    info = None if model is None else model_info(model)
    start = time.perf_counter()
    if session := active_session():
        result, events = function(*args, **kwargs), session.events
    elif reason := reason or _bypass_reason(info, args, kwargs):
        outer, bypassed.model = bypassed.model, model
        try:
            result = function(*args, **kwargs)
        finally:
            bypassed.model = outer
        events = [Event("model", (), (), reason, time.perf_counter() - start)]
    else:
        if info and not info.last_run:
            expect_compiling()
        intercept(active_session, _to_mode)
        events = (own := Session()).events
        result = own.run(function, args, kwargs)
    if info and (events or session):
        info.last_run = events
    if not session and (log := event_log.get()) is not None:
        log += events
    # A part that was left to PyTorch, in a model that was too, has been counted with that.
    if run_totals and events and not session and not (reason and bypassed.model is not None):
        run_totals.add(_name_of(model), time.perf_counter() - start, events)
    return result


def _name_of(model: nn.Module | None) -> str:
    if isinstance(model, ScriptModule):
        return str(getattr(model, "original_name", "TorchScript"))
    return "torch.compile" if model is None else type(model).__name__
