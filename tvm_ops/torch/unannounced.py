"""Calls that read or alias tensors, but that PyTorch tells no function mode of. Here they tell a session."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from tvm_ops.torch import internals
from tvm_ops.torch.session import listening
from tvm_ops.torch.tensors import tensors_in


def _announced(call: Callable[..., Any]) -> Callable[..., Any]:
    def announcing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not listening():
            return call(self, *args, **kwargs)
        return torch.overrides.handle_torch_function(self, tensors_in((args, kwargs)), *args, **kwargs)

    return announcing


def _revealing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def revealing(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (session := listening()):
            session.reveal(tensors_in((args, kwargs)))
        return method(*args, **kwargs)

    return revealing


@functools.cache
def announce_all() -> None:
    """For the rest of the process. Outside a session the wrappers do nothing."""
    for kind in internals.SCRIPT_CALLABLES:
        kind.__call__ = _announced(kind.__call__)
    Tensor.as_subclass = _revealing(Tensor.as_subclass)
    nn.Parameter.__new__ = staticmethod(_revealing(nn.Parameter.__new__))
    Variable.__new__ = staticmethod(_revealing(Variable.__new__))
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = _revealing(torch.to_dlpack)
