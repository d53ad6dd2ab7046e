"""Runs TorchScript node by node while a model is traced, so that its sizes and branches are Python's."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tvm_ops.torch import internals, torchscript
from tvm_ops.torch.tracer.sizes import OpenNumber, fixed

# Set while a model is traced, to what refuses it.
refusal: ContextVar[Callable[[str], Exception] | None] = ContextVar("refusal", default=None)

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "rsub": lambda number, other: other - number,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "abs": abs,
    "min": min,
    "max": max,
    "Bool": bool,
    "Int": math.trunc,
    "Float": lambda number: number * 1.0,
    # torch.jit.trace computes with sizes as tensors. An open size stands for its tensor here.
    "NumToTensor": operator.pos,
    "ScalarImplicit": operator.pos,
}
_NEVER_ROUND = ("add", "sub", "rsub", "mul", "neg", "floor_divide", "remainder", "Int", "ScalarImplicit")


def _is_tensor(argument: Any) -> bool:
    return bool(argument.type.kind() == "TensorType")


def _on_numbers(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the operator gives if it is arithmetic on open sizes, or else None."""
    schema, name = function._schema, function._schema.name.partition("::")[2]
    if name in ("eq", "ne", "mul") and any(isinstance(each, list) for each in args):
        return _ON_NUMBERS[name](*args)
    if not any(isinstance(each, OpenNumber) for each in args):
        return None
    if name == "div" and kwargs.get("rounding_mode") == "floor":
        name, kwargs = "floor_divide", {}
    if name not in _ON_NUMBERS or any(value != 1 for value in kwargs.values()):  # such as add's alpha
        return None
    if not any(map(_is_tensor, schema.arguments)):
        return _ON_NUMBERS[name](*args)
    takes_sizes = isinstance(args[0], OpenNumber) or _is_tensor(schema.arguments[1])
    integers = all(
        not each.ndim and each.dtype == torch.int64 if isinstance(each, Tensor) else isinstance(each, int)
        for each in args
    )
    if name not in _NEVER_ROUND or not takes_sizes or not integers:
        return None
    result = _ON_NUMBERS[name](*(int(each) if isinstance(each, Tensor) else each for each in args))
    return torch.tensor(result) if type(result) is int and _is_tensor(schema.returns[0]) else result


def _handle(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function is torchscript.set_attribute:
        raise refusal.get()(f"it changes its attribute {args[1]}")  # type: ignore[misc]
    if len(args) == 3 and function._schema.arguments[2].name == "alpha":
        args, kwargs = args[:2], {"alpha": args[2]}
    if (result := _on_numbers(function, args, kwargs)) is not None:
        return result
    if function is torch.ops.aten.len.Tensor:
        return args[0].size(0)
    if function is torch.ops.aten.slice.Tensor:
        x, axis, *bounds = args
        return x[(slice(None),) * (axis % x.ndim) + (slice(*bounds),)]
    is_scalar = function._schema.name in ("aten::add", "aten::sub", "aten::mul", "aten::div")
    given = [
        torch.tensor(fixed(each))
        if isinstance(each, OpenNumber) and _is_tensor(argument) and not (is_scalar and position)
        else each
        for position, (each, argument) in enumerate(zip(args, function._schema.arguments, strict=False))
    ]
    return function(*given, **kwargs)


def _simplify(graph: Any) -> None:
    """Takes out what the interpreter does not read, and a library does not need."""
    for node in graph.findAllNodes("prim::TupleConstruct"):  # its fields' names
        node.output().setType(torch.TupleType(node.output().type().elements()))
    needless = graph.findAllNodes("prim::Print")
    for node in graph.findAllNodes("prim::CreateObject"):
        if "torch.autograd.grad_mode" in str(node.output().type()):
            needless += [*(use.user for use in node.output().uses()), node]
    for node in needless:
        if not node.hasUses():
            node.destroy()


def run(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with internals.without_modes():
        _simplify(graph := function.inlined_graph)
        script = torchscript.Interpreter(function, graph)
    return script.run(function, _handle, args, kwargs)


def module_at(frame: FrameType) -> str:
    node = torchscript.node_at(frame)
    return re.sub(r"\(.*?\)|\b(SELF|UNKNOWN_INSTANCE)\b", "", node.getModuleHierarchy()) if node else ""


def line_at(frame: FrameType) -> str | None:
    if not (node := torchscript.node_at(frame)):
        return None
    text = (node.inputsAt(1).node() if node.kind() == "prim::SetAttr" else node).sourceRange()  # it has none
    place = re.search(r'File "(.*)", line (\d+)|(\S+)\((\d+)\): ', text)
    code = re.search(r"(.*)\n.*<--- HERE", text)
    file, number = filter(None, place.groups()) if place else ("TorchScript", "?")
    return f"{Path(file).name}:{number}" + (f" `{code[1].strip():.100}`" if code else "")
