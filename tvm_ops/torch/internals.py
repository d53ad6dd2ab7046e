"""All that we ask of PyTorch beyond its public functions. Each name here exists from release 2.7 on."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_C = torch._C
without_subclasses = _C.DisableTorchFunctionSubclass
without_modes = _C.DisableTorchFunction  # nor subclasses
are_subclasses_heard = _C._is_torch_function_enabled
SCRIPT_CALLABLES = (_C.ScriptMethod, _C.ScriptFunction)


def is_transformed() -> bool:
    """Whether tensors may carry a tangent or a hidden batch, which a kernel would drop."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def is_batched(grad: Tensor) -> bool:
    """As the gradients of a vectorised Jacobian are."""
    return _C._functorch.is_legacy_batchedtensor(grad)


def is_dispatch_watched() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def why_stand_aside() -> str | None:
    if is_transformed():
        return "forward-mode differentiation or a torch.func transform is active"
    if is_dispatch_watched() or _C._is_tracing():
        return "a tracer or a dispatch mode is watching PyTorch's operators"
    return None


def unwatched() -> contextlib.ExitStack:
    """For work that was put off until inside a transform or a mode, whose tensors would have no memory."""
    guards = contextlib.ExitStack()
    guards.enter_context(without_modes())
    if _C._are_functorch_transforms_active():
        guards.enter_context(_C._DisableFuncTorch())
    if is_dispatch_watched():
        guards.enter_context(_disable_current_modes())
    return guards


def is_function_watched() -> bool:
    """Whether a function mode is active, other than the one behind torch.set_default_device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def is_in_custom_function() -> bool:
    """Autograd turns forward mode off around the forward method of an autograd.Function."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_saving_hooked() -> bool:
    """As in a checkpoint. A release that cannot say so directly still refuses to disable such hooks."""
    if top := getattr(_C._autograd, "_top_saved_tensors_default_hooks", None):
        return top(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def skip_in_dynamo(function: Any) -> None:
    """Only its own frame. This imports TorchDynamo."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def wrapper(kind: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor with no memory. C++ that asks for its address gets an error, not a null pointer."""
    tensor = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device="cpu")
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def convolution_format(x: Tensor, weight: Tensor, *options: Any) -> torch.memory_format:
    """Of PyTorch's result, which depends on its backend. `options` are torch.convolution's after the bias."""
    backend = _C._select_conv_backend(x, weight, None, *options)
    return _C._conv_determine_backend_memory_format(x, weight, backend)
