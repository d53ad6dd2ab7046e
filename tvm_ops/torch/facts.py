"""What each node of a graph does to memory, found by running the graph on fake tensors."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

UNKNOWN = object()
# They are dropped where they return their input as it is.
_IDLE = ("dropout", "feature_dropout", "alpha_dropout", "contiguous", "float", "double", "to", "type")


@dataclass
class Facts:
    value: Any = UNKNOWN  # with the shape and strides that PyTorch gives it
    grad_enabled: bool = False
    requires_grad: bool = False
    written: set[int] = field(default_factory=set)  # storages
    in_place_of: fx.Node | None = None  # the input that it writes and returns
    views: bool = False  # whether it may return memory of an input in any other way


def facts(node: fx.Node) -> Facts:
    return node.meta["tvm_ops"]


def value_of(argument: Any) -> Any:
    """The fake tensor of a node, if its shape is known. Anything but a node is its own value."""
    if not isinstance(argument, fx.Node):
        return argument
    value = facts(argument).value
    return value if isinstance(value, Tensor) and all(type(n) is int for n in value.shape) else UNKNOWN


def storages(value: Any) -> set[int]:
    tensors = (
        each for each in tree_leaves(value) if isinstance(each, Tensor) and each.layout == torch.strided
    )
    return {tensor.untyped_storage()._cdata for tensor in tensors}


def name_of(node: fx.Node) -> str:
    """One name for an operator of PyTorch's own, however it is spelt. Empty for anything else."""
    target: Any = getattr(node.target, "overloadpacket", node.target)
    if node.op == "call_method":
        return target.rstrip("_")
    module = getattr(target, "__module__", None) or ""
    if node.op != "call_function" or module not in _OWN_MODULES:
        return ""
    name = target.__name__.rstrip("_")
    return name[1:] if name in ("iadd", "isub", "imul", "itruediv") else name


_OWN_MODULES = ("torch", "torch.nn.functional", "torch._C._nn", "torch._ops.aten", "_operator")


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def stand_in(value: Any) -> Any:
    """A fake tensor like `value`, with no history. Call it under a FakeTensorMode."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    if not value.requires_grad:
        return fake
    return fake.requires_grad_() if value.is_leaf else fake.requires_grad_().clone()


def function_of(node: fx.Node) -> Any:
    target: Any = node.target
    if node.op != "call_method":
        return target
    return lambda owner, *args, **kwargs: getattr(owner, target)(*args, **kwargs)


def study(graph: fx.Graph, inputs: Sequence[Any]) -> None:
    """Gives every node its Facts, folds sizes into constants, and makes each in-place operator's later
    readers read its result. Call it under a FakeTensorMode."""
    given, order = iter(inputs), {node: number for number, node in enumerate(graph.nodes)}
    for node in order:
        node.meta["tvm_ops"] = found = Facts(grad_enabled=torch.is_grad_enabled())
        if node.op == "placeholder":
            found.value = stand_in(next(given))
        elif node.op != "output":
            _try(node, found)
        found.requires_grad = getattr(found.value, "requires_grad", False)
        if type(found.value) in (int, bool, torch.Size):
            _fold(node, found.value)
            if node.op != "placeholder" and not found.written:
                graph.erase_node(node)
        elif source := found.in_place_of:
            if not found.written and name_of(node).startswith(_IDLE):
                node.replace_all_uses_with(source)
                graph.erase_node(node)
            elif found.written:
                source.replace_all_uses_with(node, lambda user, node=node: order[user] > order[node])
            else:
                found.in_place_of, found.views = None, True


def _try(node: fx.Node, found: Facts) -> None:
    sources = {source: facts(source).value for source in node.all_input_nodes}
    tensors = {source: value for source, value in sources.items() if isinstance(value, Tensor)}
    versions = {source: tensor._version for source, tensor in tensors.items()}
    quiet = logging.getLogger("torch._subclasses.fake_tensor")
    quiet.disabled, was_disabled = True, quiet.disabled
    try:
        if all(value is not UNKNOWN for value in sources.values()):
            args, kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda a: sources[a] if isinstance(a, fx.Node) else stand_in(a)
            )
            found.value = function_of(node)(*args, **kwargs)
    except Exception:  # it needs real data, or it is an error that the real run will raise
        pass
    finally:
        quiet.disabled = was_disabled
    if found.value is UNKNOWN:
        found.written, found.views = storages(list(tensors.values())), True
        return
    found.written = storages(
        [tensor for source, tensor in tensors.items() if tensor._version != versions[source]]
    )
    found.in_place_of = next((source for source, tensor in tensors.items() if tensor is found.value), None)
    found.views = not found.in_place_of and bool(storages(found.value) & storages(list(sources.values())))


def _fold(node: fx.Node, constant: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda a: constant if a is node else a)


def origin(node: fx.Node) -> fx.Node:
    """The node that made the tensor which `node` returns."""
    while source := facts(node).in_place_of:
        node = source
    return node


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Every user of the tensor that `node` makes, before and after operators that change it in place."""
    for user in node.users:
        yield user
        if facts(user).in_place_of is node:
            yield from readers(user)


def is_private(node: fx.Node) -> bool:
    """Whether the tensor was made in this graph and has no views."""
    first = origin(node)
    made_here = first.op != "placeholder" and bool(first.all_input_nodes) and not facts(first).views
    return made_here and not any(facts(reader).views for reader in readers(first))
