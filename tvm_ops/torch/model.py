"""A model that runs on our kernels."""

import copy
import functools
import io
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from tvm_ops.torch.capture import PythonRunner
from tvm_ops.torch.program import Ran, trail
from tvm_ops.torch.script import ScriptRunner

Model = TypeVar("Model", bound=nn.Module)


class Forward:
    """Stands in for a model's forward method, and remembers what its last call ran."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.scripted = model, isinstance(model, torch.jit.ScriptModule)
        self.last_run: list[Ran] | None = None
        self._runner = ScriptRunner(model) if self.scripted else PythonRunner(model)
        if not self.scripted:
            self.__wrapped__ = model.forward  # for libraries that read its signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not self.scripted:
            return self.model.forward(*args, **kwargs)
        return self._call(*args, **kwargs)

    @torch.compiler.disable(reason="a TorchScript module is traced apart from the Python around it")
    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
            return self.model.forward(*args, **kwargs)
        special = [each for each in tree_leaves((args, kwargs)) if _is_special(each)]
        if special and torch._C._is_torch_function_enabled():
            # To a subclass such as MONAI's MetaTensor, the whole model is then one operator.
            def forward(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = tree_map_only(_is_special, lambda t: t.as_subclass(Tensor), (args, kwargs))
                return self._call(*args, **kwargs)

            return torch.overrides.handle_torch_function(forward, special, *args, **kwargs)
        outer, ran = trail.get(), list[Ran]()
        token = trail.set(ran)
        try:
            result = self._runner(*args, **kwargs)
        finally:
            trail.reset(token)
        self.last_run = ran
        if outer is not None:
            outer += ran
        return result


def _is_special(value: Any) -> bool:
    if not isinstance(value, Tensor) or type(value) in (Tensor, nn.Parameter):
        return False
    return type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


class Optimized:
    """Mixed into the model's class. An instance shares the model's __dict__, and so all of its state."""

    __slots__ = ()
    _tvm_ops_forward: Forward

    @property
    def forward(self) -> Callable[..., Any]:
        return self._tvm_ops_forward

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return optimize(copy.deepcopy(self._tvm_ops_forward.model, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        model = self._tvm_ops_forward.model
        if not self._tvm_ops_forward.scripted:
            return optimize, (model,)
        saved = io.BytesIO()
        torch.jit.save(model, saved)  # PyTorch does not pickle a TorchScript module
        return optimize_saved_script, (saved.getvalue(),)


@functools.cache
def _optimized_class(original: Any) -> Any:
    members = {"__slots__": ("_tvm_ops_forward",), "__module__": __name__}
    # Not through the metaclass's __init__, with which TorchScript would compile the class.
    return type.__new__(type(original), original.__name__, (Optimized, original), members)


def optimize(model: Model) -> Model:
    """The model running on tvm-ops kernels, for inference and training.

    The result is an instance of the model's class that shares all of its state: parameters, buffers,
    hooks and the training flag. `model` itself still runs on PyTorch.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, Optimized):
        return model
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("optimize the model first, then wrap the result in DistributedDataParallel")
    _optimize_scripts_in(model)
    original: Any = type(model)
    fast = object.__new__(_optimized_class(original))
    object.__setattr__(fast, "__dict__", model.__dict__)
    object.__setattr__(fast, "_tvm_ops_forward", Forward(model))
    return fast


def _optimize_scripts_in(module: nn.Module) -> None:
    """TorchDynamo does not look inside a TorchScript module."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    for name, child in list(module.named_children()):
        if isinstance(child, torch.jit.ScriptModule) and hasattr(child, "forward"):
            setattr(module, name, optimize(child))
        _optimize_scripts_in(child)


def optimize_saved_script(saved: bytes) -> nn.Module:
    """Pickles name this function and `optimize`, so both stay in this module."""
    return optimize(torch.jit.load(io.BytesIO(saved)))
