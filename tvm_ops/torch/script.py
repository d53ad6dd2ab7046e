"""Runs TorchScript modules, by tracing the operators that their interpreter calls."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from tvm_ops.torch.facts import new_fake_mode, stand_in
from tvm_ops.torch.program import Programs, Ran, plumbing, trail

# A trace would not repeat these, or would freeze their answers.
_UNTRACEABLE = {
    "prim::SetAttr", "prim::PythonOp", "prim::Print", "prim::Enter", "prim::fork", "prim::CallMethod",
    "prim::requires_grad", "aten::set_grad_enabled", "aten::is_grad_enabled", "aten::manual_seed",
}  # fmt: skip


class _Recorder(TorchDispatchMode):
    """Runs on fake tensors. Inference mode skips autograd, which would take composite operators apart."""

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.fake_mode = fx.Graph(), new_fake_mode()
        self.known: dict[int, tuple[Any, fx.Node, Any]] = {}  # by id: the tensor, its node, its stand-in

    def declare(self, value: Any) -> None:
        node = self.graph.placeholder(f"input{len(self.graph.nodes)}")
        if isinstance(value, Tensor):
            with self.fake_mode:
                self.known[id(value)] = (value, node, stand_in(value))

    def node_of(self, value: Any) -> Any:
        return self.known[id(value)][1] if id(value) in self.known else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
        constant = tensors and not any(id(each) in self.known for each in tensors)
        if (
            constant
            and torch.Tag.nondeterministic_seeded not in func.tags
            and not any(each.dim() for each in tensors)
        ):
            return func(*args, **arguments[1])  # a traced module does its arithmetic on sizes in tensors
        with self.fake_mode:
            fakes = tree_map(
                lambda a: self.known[id(a)][2] if id(a) in self.known else stand_in(a), arguments
            )
            result = func(*fakes[0], **fakes[1])
        if any(
            isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in tree_leaves(result)
        ):
            raise RuntimeError("it reads a number out of a tensor")
        if not any(isinstance(each, Tensor) for each in tree_leaves(result)) and not func._schema.is_mutable:
            return result
        node = self.graph.call_function(func, *tree_map(self.node_of, arguments))
        if isinstance(result, Tensor):
            self.known[id(result)] = (result, node, result)
        for position, each in enumerate(result if isinstance(result, list | tuple) else ()):
            self.known[id(each)] = (each, self.graph.call_function(operator.getitem, (node, position)), each)
        return result


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


class _Untraceable(Exception):
    pass


class ScriptRunner:
    """A trace holds for one set of input shapes and of the attributes that the script reads."""

    def __init__(self, module: torch.jit.ScriptModule) -> None:
        self._module, graph = module, module.inlined_graph
        paths: dict[int, tuple[str, ...]] = {next(graph.inputs()).unique(): ()}
        attributes: dict[tuple[str, ...], None] = {}
        self._obstacle = None
        for node in _nodes(graph):
            if node.kind() in _UNTRACEABLE or (
                node.kind() == "prim::GetAttr" and node.input().unique() not in paths
            ):
                self._obstacle = f"its script uses {node.kind()}"
            elif node.kind() == "prim::GetAttr":
                path = paths[node.output().unique()] = (*paths[node.input().unique()], node.s("name"))
                if node.output().type().kind() != "ClassType":
                    attributes[path] = None
        self._attributes = list(attributes)
        self._programs: dict[Any, Programs] = {}

    def _state(self) -> list[Any]:
        return [
            functools.reduce(lambda c, name: c.getattr(name), path, self._module._c)
            for path in self._attributes
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, structure = tree_flatten((args, kwargs, self._state()))
        first_seen: dict[int, int] = {}
        shared = (
            first_seen.setdefault(id(each), at) for at, each in enumerate(inputs) if isinstance(each, Tensor)
        )
        key = (structure, *shared)
        if key not in self._programs:
            self._programs[key] = Programs(functools.partial(self._trace, structure))
        reason = self._obstacle
        try:
            program = None if reason else self._programs[key].program(inputs)
        except _Untraceable as error:
            program, reason = None, str(error)
        if program:
            return program(inputs)
        result = self._module.forward(*args, **kwargs)
        self._obstacle = reason  # only now, since bad input also ends a trace
        if (ran := trail.get()) is not None:
            ran.append(Ran(self._module.original_name, "TorchScript", reason))
        return result

    def _trace(self, structure: Any, inputs: Sequence[Any]) -> fx.Graph:
        recorder = _Recorder()
        args, kwargs, _ = tree_unflatten(list(inputs), structure)
        try:
            with (
                torch.inference_mode(),
                torch.autocast("cpu", enabled=False),
                torch.jit.optimized_execution(False),
            ):
                for each in inputs:
                    recorder.declare(each)
                with recorder:
                    result = self._module.forward(*args, **kwargs)
        except Exception as error:
            cause = str(error).strip().splitlines()[-1]
            raise _Untraceable(f"its script cannot be traced without data: {cause}") from None
        leaves, shape = tree_flatten(result)  # fx would make its lists and dicts immutable
        gathered = plumbing(
            recorder.graph, lambda *each: tree_unflatten(each, shape), *map(recorder.node_of, leaves)
        )
        recorder.graph.output(gathered)
        return recorder.graph
