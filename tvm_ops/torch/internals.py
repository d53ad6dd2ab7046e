"""All that we ask of PyTorch beyond its public functions. Each name here exists from release 2.4 on."""

import contextlib
import ctypes
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_C = torch._C
without_subclasses = _C.DisableTorchFunctionSubclass
without_modes = _C.DisableTorchFunction  # nor subclasses
# It also puts back the grad mode. Unlike torch.inference_mode it is all C, which no interrupt can cut short.
inference_mode = _C._InferenceMode
are_subclasses_enabled = _C._is_torch_function_enabled
SCRIPT_CALLABLES = (_C.ScriptMethod, _C.ScriptFunction)
swap_impl = _C._swap_tensor_impl  # what two objects stand for. C++ must hold neither
fix_weakref = (
    _C.TensorBase._fix_weakref
)  # a tensor that only C++ held, and that a weak reference has given us
# They take tensors, and tell no function mode.
_NOT_INTERCEPTED = {"as_subclass", "set_", "from_numpy", "frombuffer"}
# They only ask or set a thread's state.
_STATE_FUNCTIONS = """
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic _is_torch_function_enabled
    _is_torch_function_mode_enabled _len_torch_function_stack _pop_torch_function_stack _get_function_stack_at
    _push_on_torch_function_stack _get_tracing_state _is_tracing _log_api_usage_once _set_grad_enabled
    is_grad_enabled is_inference_mode_enabled is_autocast_enabled get_autocast_dtype get_default_dtype
    _get_cudnn_enabled _get_deterministic_algorithms _are_functorch_transforms_active
"""
_PLACEHOLDER_ERRORS = (
    "Cannot access data pointer of Tensor",
    "its data is not allocated yet",
    "dispatch_on_subclass called with NO overloaded",
    "returned NULL without setting an exception",  # a SystemError, in older releases
)
UNSEEN_USE = (
    "a layer's result was used before tvm-ops had stored it, by C code or a thread that Python did not "
    "report. Call .data_ptr() on the result before handing it over"
)


def _is_intercepted(name: str) -> bool:
    return not name.startswith("_") and name not in _NOT_INTERCEPTED


def _intercepted_functions() -> frozenset[Any]:
    spaces = (_C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special)
    found = [getattr(space, name) for space in spaces for name in dir(space) if _is_intercepted(name)]
    found += [getattr(_C, name, None) for name in _STATE_FUNCTIONS.split()]
    return frozenset(filter(inspect.isbuiltin, found))


# PyTorch's C functions that go to a function mode before they touch a tensor, or that touch none.
INTERCEPTED_FUNCTIONS = _intercepted_functions()
INTERCEPTED_METHODS = frozenset(
    name for name in vars(_C.TensorBase) if _is_intercepted(name) or name.endswith("__")
)


def is_transformed() -> bool:
    """Whether tensors may carry a tangent or a hidden batch, which a kernel would drop."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def is_batched(grad: Tensor) -> bool:
    """As the gradients of a vectorised Jacobian are."""
    return _C._functorch.is_legacy_batchedtensor(grad)


def has_dispatch_mode() -> bool:
    return _C._len_torch_dispatch_stack() > 0


def bypass_reason() -> str | None:
    if is_transformed():
        return "forward-mode differentiation or a torch.func transform is active"
    if has_dispatch_mode() or _C._is_tracing():
        return "a tracer or a dispatch mode is watching PyTorch's operators"
    return None


def without_transforms() -> contextlib.ExitStack:
    """For work that was put off until inside a transform or a mode, whose tensors would have no memory."""
    guards = contextlib.ExitStack()
    if _C._are_functorch_transforms_active():
        guards.enter_context(_C._DisableFuncTorch())
    if has_dispatch_mode():
        guards.enter_context(_disable_current_modes())
    return guards


def has_function_mode() -> bool:
    """Whether a function mode is active, other than the one behind torch.set_default_device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def remove_mode(mode: Any) -> None:
    """An interrupt in PyTorch's own Python may have left it off the stack, or on it twice."""
    while (depth := _C._len_torch_function_stack()) and _C._get_function_stack_at(depth - 1) is mode:
        _C._pop_torch_function_stack()


def has_saved_tensors_hooks() -> bool:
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


class _Wrapper(Tensor):
    """PyTorch makes a tensor with no memory only for a class that has this method."""

    __torch_dispatch__ = NotImplemented  # type: ignore[assignment]


def placeholder(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, requires_grad: bool = False
) -> Tensor:
    """A plain Tensor with no memory. Every operator raises on it, and so does asking for its address."""
    tensor = Tensor._make_wrapper_subclass(
        _Wrapper, shape, strides, dtype=dtype, device="cpu", requires_grad=requires_grad
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    tensor.__class__ = Tensor
    return tensor


def is_about_a_placeholder(error: BaseException) -> bool:
    is_pytorchs = type(error) in (RuntimeError, SystemError)
    return is_pytorchs and any(each in str(error) for each in _PLACEHOLDER_ERRORS)


def check_unheld(placeholder: Tensor) -> None:
    if placeholder._use_count() > 1:
        raise RuntimeError(UNSEEN_USE)


def _read_use_count(address: int) -> int:
    """That of a c10::intrusive_ptr_target follows its pointer to virtual functions."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


# Builds for the CPU lack this function in 2.7 and before.
_storage_use_count = getattr(_C, "_storage_Use_Count", _read_use_count)


def has_aliases(tensor: Tensor) -> bool:
    """Whether more than the tensor and the storage's own Python object hold its storage."""
    storage = tensor.untyped_storage()  # older releases count that object only while Python holds it
    return _storage_use_count(storage._cdata) > 2


def is_shared(tensor: Tensor) -> bool:
    """Whether NumPy, DLPack or another process may write to its memory, and no function mode would see.

    Autograd holds a tensor that requires a gradient, and neither of the first two takes one.
    """
    if has_aliases(tensor) or (tensor._use_count() > 1 and not tensor.requires_grad):
        return True
    # A loaded weight is no more resizable than a NumPy array. But a StorageImpl that owns its memory starts
    # with the address twice: as its data, and as what to free. Any other layout only costs us a copy.
    storage = tensor.untyped_storage()
    if storage.resizable():
        return storage.is_shared()
    return (ctypes.c_void_p * 5).from_address(storage._cdata)[:].count(storage.data_ptr()) != 2


def convolution_format(x: Tensor, weight: Tensor, *options: Any) -> torch.memory_format:
    """Of PyTorch's result, which depends on its backend. `options` are torch.convolution's after the bias."""
    backend = _C._select_conv_backend(x, weight, None, *options)
    return _C._conv_determine_backend_memory_format(x, weight, backend)
