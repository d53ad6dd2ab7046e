"""Intercepts calls of TorchScript, which tells no mode of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tvm_ops.torch import internals


@functools.cache
def intercept(when: Callable[[], Any], handler: Callable[..., Any]) -> None:
    """While when() holds, handler(script, args, kwargs) stands in for a call.

    The patch is never undone, since others may wrap the same methods after us.
    """

    def patched(call: Callable[..., Any]) -> Callable[..., Any]:
        def intercepted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not when():
                return call(self, *args, **kwargs)
            return handler(self, args, kwargs)

        return intercepted

    for kind in internals.SCRIPT_CALLABLES:
        kind.__call__ = patched(kind.__call__)
