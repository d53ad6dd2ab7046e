"""What a model keeps in Python from one call to the next."""

import collections
import contextlib
import logging
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tvm_ops.torch.tracer.sizes import OpenNumber

_LIBRARIES = ("builtins", "torch", "numpy", "tvm_ops", "typing", "abc", "enum", "threading", "concurrent")
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)


def _is_users(thing: Any) -> bool:
    return str(getattr(thing, "__module__", None)).partition(".")[0] not in _LIBRARIES


def _parts(thing: Any) -> dict[Any, Any]:
    """All that the model's code could reach through it, by name."""
    if isinstance(thing, dict):
        return {
            key if type(key) is str else f"[{at}]": each for at, (key, each) in enumerate([*thing.items()])
        }
    if isinstance(thing, _SEQUENCES):
        return dict(enumerate(thing))
    if isinstance(thing, types.MethodType):
        return {"__self__": thing.__self__, "__func__": thing.__func__}
    if isinstance(thing, types.FunctionType) and _is_users(thing):
        code, found = thing.__code__, {"__defaults__": thing.__defaults__, **vars(thing)}
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not yet assigned
                found[name] = cell.cell_contents
        return found | {name: thing.__globals__[name] for name in code.co_names if name in thing.__globals__}
    if isinstance(thing, type):
        return {**vars(thing), "__bases__": thing.__bases__} if _is_users(thing) else {}
    holds_state = isinstance(thing, nn.Module | types.SimpleNamespace) or _is_users(type(thing))
    if not holds_state or isinstance(thing, logging.Logger):
        return {}
    return {**getattr(thing, "__dict__", {}), "__class__": type(thing)}


def _summary(thing: Any) -> Any:
    """A tensor has none: no call may write to one that it did not make, or use one that another made."""
    if isinstance(thing, OpenNumber):
        return repr(thing.example)
    if isinstance(thing, _PLAIN) or type(thing).__module__ == "itertools":
        return repr(thing)
    if isinstance(thing, np.ndarray):
        return hash(thing.tobytes())
    if isinstance(thing, np.random.Generator):
        return repr(thing.bit_generator.state)
    if isinstance(thing, np.random.RandomState):
        return repr(thing.get_state())
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return thing.getstate()
    return len(thing) if isinstance(thing, (dict, *_SEQUENCES)) else None


def state_of(model: nn.Module) -> dict[str, Any]:
    """A summary of each thing that the model can reach, by its path."""
    found = {"Python's random state": random.getstate(), "NumPy's random state": repr(np.random.get_state())}
    seen: dict[int, Any] = {}
    pending = collections.deque([("self", model)])
    while pending:
        path, thing = pending.popleft()
        if (summary := _summary(thing)) is not None:
            found[path] = summary
        if id(thing) not in seen and not isinstance(thing, (Tensor, *_PLAIN)):
            seen[id(thing)] = thing
            pending += ((f"{path}.{name}", part) for name, part in _parts(thing).items())
    return found


@contextlib.contextmanager
def in_evaluation(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its attributes again, and each list, dict or set among them its items."""
    modules = list(model.modules())
    modes = [getattr(module, "training", None) for module in modules]
    held = [each for module in modules for each in (vars(module), *vars(module).values())]
    saved = [(each, each.copy()) for each in held if isinstance(each, list | dict | set)]
    try:
        model.eval()
        yield
    finally:
        for container, items in saved:
            container.clear()
            container.extend(items) if isinstance(container, list) else container.update(items)
        for module, mode in zip(modules, modes, strict=True):
            if isinstance(module, torch.jit.ScriptModule) and mode is not None:  # which keeps it in C++
                module.training = mode
