"""Runs every model of the process as if it were optimised."""

import functools
from typing import Any

import torch
from torch import nn

from tvm_ops.graph.options import Options
from tvm_ops.torch.capture.entry import bypassed, enter, model_info, run_totals
from tvm_ops.torch.capture.session import active_session
from tvm_ops.torch.options import requested

_enabled: Options | None = None


@functools.cache
def _patch_modules() -> None:
    """Once and for good, since other libraries may wrap the same method after us."""
    call = nn.Module.__call__

    @functools.wraps(call)
    def patched(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _enabled or torch.compiler.is_compiling() or active_session():
            return call(self, *args, **kwargs)
        if model_info(self).has_conv3d:
            return enter(self, call, (self, *args), kwargs, requested.get().within(_enabled))
        if run_totals and bypassed.model is None and next(self.parameters(), None) is not None:
            return enter(self, call, (self, *args), kwargs, reason="it has no 3D convolution")
        return call(self, *args, **kwargs)

    nn.Module.__call__ = patched


def enable(*, precision: str | None = None) -> None:
    """From now on, every model with a 3D convolution that this process calls runs as if optimised."""
    global _enabled
    _enabled = Options.checked(precision=precision)
    _patch_modules()


def disable() -> None:
    """Undoes `enable`. Models from `optimize` stay as they are."""
    global _enabled
    _enabled = None
