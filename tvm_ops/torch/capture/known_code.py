"""Which code may run while a result is lazy: that which reaches tensors only through a function mode.

A profile function sees Python frames and C functions. It does not see a class, a ctypes or Cython
function, or a store into an array. So a frame is known only if nothing that its code names is one of those.
"""

import collections
import contextvars
import dis
import functools
import inspect
import sys
import threading
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tvm_ops.torch import internals

_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_VALUES = (
    *_CONTAINERS,
    str,
    bytes,
    int,
    float,
    range,
    slice,
    contextvars.ContextVar,
    torch.device,
    internals.without_subclasses,
)
_PURE_MODULES = {"builtins", "math", "itertools", "collections", "_collections", "_operator", "_abc"}
_IMPURE = {"print", "input", "breakpoint", "map", "filter", "starmap", "memoryview", "PyCapsule"}
_PURE_CLASSES = {
    types.SimpleNamespace, types.GenericAlias, types.UnionType, contextvars.ContextVar,
    *internals.SCRIPT_CALLABLES,
    torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo,
    np.dtype, np.ufunc, type(np.prod),  # NumPy asks a tensor for its memory through __array__
}  # fmt: skip
_SCALARS = {type(None), bool, int, float, str, Tensor, nn.Parameter, types.FunctionType}
_PLACES = (nn.Module, types.ModuleType, type)  # only the member that is named matters
_C_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_CACHED_FUNCTION = type(functools.cache(len))
_STORING_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_HEAP_TYPE = 1 << 9
_MOST_ITEMS = 256  # that we look at one by one
_MOST_CODES = 1 << 14


def is_known_function(function: Any) -> bool:
    """Of one that is written in C."""
    if function in internals.INTERCEPTED_FUNCTIONS:
        return True
    owner = function.__self__
    if isinstance(owner, types.ModuleType):
        return owner.__name__ in _PURE_MODULES and function.__name__ not in _IMPURE
    if isinstance(owner, Tensor):
        return function.__name__ in internals.INTERCEPTED_METHODS
    return isinstance(owner, _VALUES) or (isinstance(owner, type) and _is_known_class(owner))


def _is_python(kind: type) -> bool:
    return not any(
        isinstance(member, _C_MEMBERS) and member.__objclass__ is kind for member in vars(kind).values()
    ) and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


@functools.lru_cache(4096)
def _is_known_class(kind: type) -> bool:
    """Whether making or using an instance runs only Python, or C that leaves tensors alone."""
    if kind in _PURE_CLASSES or issubclass(kind, np.generic | np.dtype):
        return True
    return all(
        _is_python(base)
        or base in _PURE_CLASSES
        or (
            base.__name__ not in _IMPURE
            and base.__module__ in _PURE_MODULES
            and not (base.__module__ == "builtins" and base.__flags__ & _HEAP_TYPE)  # an extension's
        )
        for base in kind.__mro__
    )


def _is_known_value(value: Any, depth: int = 4) -> bool:
    kind: Any = type(value)
    if kind in _SCALARS or issubclass(kind, (nn.Module, Tensor)):
        return True
    if issubclass(kind, _CONTAINERS):
        items = tuple(dict.values(value) if issubclass(kind, dict) else value)
        if _SCALARS.issuperset(map(type, items)):
            return True
        return (
            depth > 0
            and len(items) <= _MOST_ITEMS
            and all([_is_known_value(each, depth - 1) for each in items])
        )
    if issubclass(kind, type):
        return _is_known_class(value)
    if issubclass(kind, np.ndarray):  # one that is built on a bare address shows in no use count
        return isinstance(value.base, np.ndarray | Tensor | None) and _is_known_value(value.base)
    if kind is functools.partial:
        called = value.func
        return is_known_function(called) if inspect.isbuiltin(called) else _is_known_value(called)
    if kind is types.MethodType or kind is staticmethod:
        return _is_known_value(value.__func__)
    if kind is _CACHED_FUNCTION:
        return _is_known_value(value.__wrapped__)
    if issubclass(kind, types.ModuleType):  # we cannot tell which of its members will be used
        return value.__name__.partition(".")[0] in ("torch", "numpy", "math")
    return _is_known_class(kind)


def _attribute(owner: Any, name: str) -> Any:
    """None if it is missing. No property runs, and inspect.getattr_static is too slow."""
    kind = type(owner)
    if issubclass(kind, type):
        kind = owner
    elif kind.__dictoffset__:
        own = object.__getattribute__(owner, "__dict__")
        if name in own:
            return own[name]
        if isinstance(children := own.get("_modules"), dict) and name in children:
            return children[name]
    for base in kind.__mro__:
        if name in (members := base.__dict__):
            return members[name]
    return None


_Name = tuple[str, ...]  # as in `self.block.act`


class CodeSummary(NamedTuple):
    """What a code object may do, whatever its arguments."""

    global_names: tuple[_Name, ...] = ()
    local_names: tuple[_Name, ...] = ()  # that start with an argument or a closure's variable
    is_ours: bool = False
    is_foreign: bool = False  # to us, PyTorch, einops and the standard library
    is_compiler: bool = False  # it runs too much Python to follow
    imports: bool = False
    waits: bool = False  # in a loop, perhaps for another thread
    stores_in: frozenset[str] = frozenset()  # the arguments and globals, where another thread may look


def _read(code: types.CodeType) -> CodeSummary:
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    given = {*code.co_varnames[:count], *code.co_freevars}  # the other locals come from these and globals
    given -= {"__class__", *code.co_varnames[: 3 * (code.co_name == "__torch_function__")]}  # only passed on
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    global_names: list[_Name] = []
    local_names: list[_Name] = []
    growing: list[_Name] | None = None  # the list whose last name has just been loaded
    in_isinstance = waits = False  # a class is not called in the first
    stores_in: set[str] = set()
    roots: dict[Any, str] = {}  # the argument or global that an expression starts with, by its place
    for step in steps:
        kind, name = step.opname, step.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            if growing:
                growing[-1] += (name,)
                stores_in |= {growing[-1][0]} - {"torch"} if name in _STORING_METHODS else set()
            continue
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in code.co_freevars):
            stores_in.add(name)
        elif kind in ("STORE_ATTR", "STORE_SUBSCR") and start in roots:
            stores_in.add(roots[start])
        if "BACKWARD" in kind and "NO_INTERRUPT" not in kind:
            waits |= next(each for each in steps if each.offset >= name).opname != "FOR_ITER"
        in_isinstance = name == "isinstance" or (in_isinstance and not kind.startswith("CALL"))
        growing = None
        if kind in ("LOAD_GLOBAL", "LOAD_NAME") and not in_isinstance:
            (growing := global_names).append((name,))
        elif ("LOAD_FAST" in kind or kind == "LOAD_DEREF") and not in_isinstance:
            for each in name if isinstance(name, tuple) else (name,):
                growing = local_names if each in given else None
                local_names += [(each,)] * (each in given)
        if growing:
            roots[start] = growing[-1][0]
    imports = any(each.opname == "IMPORT_NAME" for each in steps)
    return CodeSummary(
        tuple(set(global_names)),
        tuple(set(local_names)),
        is_foreign=True,
        imports=imports,
        waits=waits,
        stores_in=frozenset(stores_in),
    )


_codes: dict[int, tuple[CodeSummary, types.CodeType]] = {}  # by id, since hashing a code object is slow


plain_codes: set[int] = set()  # the ids of those among them that are known whatever their frame holds


def summary_of(frame: types.FrameType) -> CodeSummary:
    if found := _codes.get(id(frame.f_code)):
        return found[0]
    module = str(frame.f_globals.get("__name__"))
    package = module.partition(".")[0]
    if module.startswith(("torch._dynamo", "importlib._bootstrap", "_frozen_importlib")):
        code = CodeSummary(is_compiler=True)
    elif module.startswith("tvm_ops.torch."):
        code = CodeSummary(is_ours=True)
    elif package in ("torch", "einops") or package in sys.stdlib_module_names:
        code = CodeSummary()  # only their C calls need judging
    else:
        code = _read(frame.f_code)
    if len(_codes) > _MOST_CODES:
        plain_codes.clear()
        _codes.clear()
    _codes[id(frame.f_code)] = (code, frame.f_code)
    if not code.is_foreign and not code.is_compiler:
        plain_codes.add(id(frame.f_code))
    return code


def _are_known(names: tuple[_Name, ...], variables: Mapping[str, Any]) -> bool:
    for name in names:
        value = variables.get(name[0])
        for attribute in name[1:]:
            if not issubclass(type(value), _PLACES) and not _is_known_value(value):
                return False
            value = _attribute(value, attribute)
        if type(value) not in _SCALARS and not _is_known_value(value):
            return False
    return True


def has_known_globals(code: CodeSummary, frame: types.FrameType) -> bool:
    return not code.imports and _are_known(
        code.global_names, collections.ChainMap(frame.f_globals, frame.f_builtins)
    )


def has_known_locals(code: CodeSummary, frame: types.FrameType) -> bool:
    """Of a frame that is about to start."""
    variables = frame.f_locals
    if (code.waits or code.stores_in) and threading.active_count() > 1:
        # A subclass's own methods store in the tensor, which is no way to another thread. Networks store in
        # themselves, and must stay fused beside the idle threads of a notebook or a progress bar.
        kind = variables.get("cls", type(variables.get("self")))
        is_subclass = isinstance(kind, type) and issubclass(kind, Tensor)
        in_modules = all(issubclass(type(variables.get(name)), nn.Module) for name in code.stores_in)
        if not is_subclass and (code.waits or not in_modules):
            return False
    return _are_known(code.local_names, variables)
