"""Runs a TorchScript graph node by node, so that a session sees its operators as it sees Python's."""

import copy
import functools
import inspect
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from tvm_ops.torch import internals
from tvm_ops.torch.garbage_collection import collector_paused

Handle = Callable[[Any, Sequence[Any], dict[str, Any]], Any]  # calls a function of PyTorch's
Values = dict[int, Any]  # by a graph value's number

# Python's own lists, tuples and dicts stand for TorchScript's. Through torch.ops they would be copied.
_WRITING: dict[str, Callable[..., Any]] = {
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::_set_item": lambda items, key, item: items.__setitem__(key, item) or items,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::reverse": list.reverse,
    "aten::pop.t": list.pop,
}
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **_WRITING,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::len.t": len,
    "aten::list.t": list,
    "aten::add.t": operator.add,
    "aten::mul.left_t": operator.mul,
    "aten::mul.right_": operator.mul,
    "aten::slice.t": lambda items, start, end, step: items[start:end:step],
    # Through the dispatcher, these would have a pending result computed.
    "aten::dim": Tensor.dim,
    "aten::numel": Tensor.numel,
    "aten::size.int": Tensor.size,
    "aten::size.default": lambda x: list(x.shape),
    "aten::format": lambda text, *items: text.format(*items),
    "aten::warn": lambda message, level=2: warnings.warn(message, stacklevel=2),
}
_BRANCHING = ("prim::If", "prim::Loop")
_CONVOLVING = (
    *(f"aten::conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    "aten::convolution",
    "aten::_convolution",
)
_CONTAINERS = ("ListType", "DictType")


class UnsupportedScriptError(Exception):
    """Its message names what the script uses."""


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _sources_and_results(node: Any) -> tuple[list[int], list[int]]:
    """By position, since each of PyTorch's iterators ends in a C++ exception, which is slow."""
    sources = map(node.inputsAt, range(node.inputsSize()))
    return _numbers(sources), _numbers(map(node.outputsAt, range(node.outputsSize())))


def _raise(message: str, kind: str | None = None) -> None:
    raise torch.jit.Error(f"{kind or 'RuntimeError'}: {message}")


def _overload(schema: str) -> str:
    name = schema.partition("(")[0]
    return name if "." in name else f"{name}.default"


@functools.cache
def _operator(schema: str) -> Callable[[Handle, list[Any]], Any]:
    """Of a schema such as "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"."""
    full_name = _overload(schema)
    space, _, name = full_name.partition("::")
    name, _, overload = name.partition(".")
    function = getattr(getattr(getattr(torch.ops, space), name, None), overload, None)
    if function is None or "..." in schema:
        raise UnsupportedScriptError(full_name)
    arguments = function._schema.arguments
    kinds = [each.type for each in arguments if each.alias_info or "t" in re.findall(r"\w+", str(each.type))]
    if any(kind != torch.TensorType.get() and "Tensor" not in str(kind) for kind in kinds):
        raise UnsupportedScriptError(full_name)  # it aliases a container, or needs the type of one
    named = [each.name for each in arguments if each.kwarg_only]
    count = len(arguments) - len(named)
    return lambda handle, args: handle(function, args[:count], dict(zip(named, args[count:], strict=True)))


class _Block:
    def __init__(self, block: Any) -> None:
        self.inputs, self.outputs = _numbers(block.inputs()), _numbers(block.outputs())
        self.constants: Values = {}
        self.free = set(self.outputs)  # what it reads of the blocks around it
        steps = []
        for node in block.nodes():
            sources, results = _sources_and_results(node)
            if node.kind() == "prim::Constant" and node.output().type().kind() != "ListType":
                if node.output().uses():
                    self.constants[results[0]] = node.output().toIValue()
                continue
            inner = [_Block(each) for each in node.blocks()] if node.kind() in _BRANCHING else []
            read = set(sources).union(*(each.free for each in inner))
            steps.append((self._action(node, inner, len(results)), node, sources, results, read))
        own = {*self.inputs, *(result for *_, results, _ in steps for result in results)}
        # A value that has died need not be stored, so each is dropped after its last use.
        self.steps = []
        for action, node, sources, results, read in reversed(steps):
            self.steps.append((action, node, sources, results, (read.union(results) - self.free) & own))
            self.free |= read
        self.steps.reverse()
        self.free -= own | self.constants.keys()

    @staticmethod
    def _action(node: Any, inner: list["_Block"], results: int) -> Callable[[Handle, Values, list[Any]], Any]:
        """A function that gives the node's outputs."""
        kind = node.kind()
        if kind == "prim::If":
            return lambda handle, values, args: inner[0 if args[0] else 1].run(handle, values, ())
        if kind == "prim::Loop":
            return inner[0].loop
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return lambda handle, values, args: args[0]
        if kind == "prim::Constant":
            items = node.output().toIValue()
            return lambda handle, values, args: [list(items)]
        if kind == "prim::GetAttr":
            name = node.s("name")
            return lambda handle, values, args: [_attribute(args[0], name)]
        if kind == "prim::SetAttr":
            name = node.s("name")
            return lambda handle, values, args: handle(set_attribute, (args[0], name, args[1]), {}) or ()
        if kind == "prim::TupleConstruct" and not node.output().type().annotation_str.startswith("Tuple"):
            raise UnsupportedScriptError("a named tuple")
        function, schema = _raise if kind == "prim::RaiseException" else None, node.schema()
        if function := function or _IN_PYTHON.get(kind) or _IN_PYTHON.get(_overload(schema)):
            return lambda handle, values, args: [function(*args)][:results]
        if "::" not in schema or list(node.blocks()):
            raise UnsupportedScriptError(kind)
        call = _operator(schema)
        if results > 1:
            return lambda handle, values, args: call(handle, args)
        return lambda handle, values, args: [call(handle, args)][:results]

    def run(self, handle: Handle, values: Values, args: Sequence[Any]) -> list[Any]:
        values |= self.constants
        values.update(zip(self.inputs, args, strict=True))
        for action, _node, sources, results, dying in self.steps:  # node_at reads the node
            values.update(
                zip(results, action(handle, values, [values[each] for each in sources]), strict=True)
            )
            for number in dying:
                del values[number]
        found = [values[each] for each in self.outputs]
        for number in {*self.outputs, *self.inputs} - self.free:
            values.pop(number, None)
        return found

    def loop(self, handle: Handle, values: Values, args: list[Any]) -> list[Any]:
        most, going, *carried = args
        for trip in range(most):
            if not going:
                break
            going, *carried = self.run(handle, values, [trip, *carried])
        return carried


def node_at(frame: FrameType) -> Any:
    """The node that is being run, if this is a frame of the interpreter."""
    return frame.f_locals.get("_node") if frame.f_code is _Block.run.__code__ else None


def _attribute(owner: Any, name: str) -> Any:
    return owner.getattr(name) if isinstance(owner, torch._C.ScriptModule) else getattr(owner, name)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, torch._C.ScriptModule):
        owner.setattr(name, value)
    else:
        setattr(owner, name, value)


def _fits(value: Any, kind: Any) -> bool:
    """Whether TorchScript would take the value as it is."""
    if kind.kind() == "OptionalType":
        return value is None or _fits(value, kind.getElementType())
    if kind.kind() == "ListType":
        return type(value) is list and all(_fits(each, kind.getElementType()) for each in value)
    if kind.kind() == "TensorType":
        return isinstance(value, Tensor)
    return type(value).__name__ == str(kind) and isinstance(value, int | float | str)


class Interpreter:
    """Of a script's function or method, and its inlined graph. Raises UnsupportedScriptError."""

    def __init__(self, function: Any, graph: Any) -> None:
        self._is_method = isinstance(function, torch.ScriptMethod)
        self._arguments = function.schema.arguments[self._is_method :]
        self._graph, self._body = graph, _Block(graph)  # the graph owns the nodes

    def _bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        rest = self._arguments[len(args) :]
        if len(args) > len(self._arguments) or not kwargs.keys() <= {each.name for each in rest}:
            return []
        absent = inspect.Parameter.empty
        defaults = (each.default_value if each.has_default_value() else absent for each in rest)
        return [
            *args,
            *(kwargs.get(each.name, default) for each, default in zip(rest, defaults, strict=True)),
        ]

    def takes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        given = self._bound(args, kwargs)
        return bool(given) and all(map(_fits, given, (each.type for each in self._arguments)))

    def run(self, function: Any, handle: Handle, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = [copy.copy(each) if type(each) is list else each for each in self._bound(args, kwargs)]
        try:
            return self._body.run(handle, {}, [function.owner, *given] if self._is_method else given)[0]
        except (IndexError, KeyError, ValueError) as error:  # TorchScript raises each of these as this
            raise RuntimeError(str(error)) from error


def _is_written_container(value: Any) -> bool:
    """An attribute is read as a copy, so it may only meet uses that do not keep or change it."""
    reading = ("aten::__getitem__", "aten::len", "prim::ListUnpack")
    return value.type().kind() in _CONTAINERS and any(use.user.kind() not in reading for use in value.uses())


def _read(function: Any) -> Interpreter | str:
    graph = function.inlined_graph
    if not any(map(graph.findNode, _CONVOLVING)):
        return "its script has no convolution"
    writes = any(graph.findNode(name.partition(".")[0]) for name in _WRITING)
    if writes and any(_is_written_container(node.output()) for node in graph.findAllNodes("prim::GetAttr")):
        return "its script uses an attribute that is a list or a dict, and may write to it"
    try:
        return Interpreter(function, graph)
    except UnsupportedScriptError as error:
        return f"its script uses {error}"


def interpreter_for(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Interpreter | str:
    """Or else why TorchScript itself must run this call."""
    if "_tvm_ops_interpreter" not in vars(function):
        with collector_paused():
            function._tvm_ops_interpreter = _read(function)
    if isinstance(found := function._tvm_ops_interpreter, str) or found.takes(args, kwargs):
        return found
    return "its arguments are not tensors, numbers or lists of them, of the types that it declares"


@functools.cache
def intercept(when: Callable[[], Any], handler: Callable[..., Any]) -> None:
    """While when() holds, handler(script, args, kwargs) stands in for a call, of which no mode is told.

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
