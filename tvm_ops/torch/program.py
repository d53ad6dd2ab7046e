"""A graph, rewritten for one set of input shapes and run node by node."""

import contextlib
import operator
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tvm_ops import dispatch
from tvm_ops.problem.base import Problem
from tvm_ops.torch import launch
from tvm_ops.torch.facts import function_of, new_fake_mode, stand_in, study, value_of
from tvm_ops.torch.rewriting import rewrite

_MAX_PROGRAMS = 64  # for one graph


@dataclass
class Ran:
    """One node of one call. A backward pass adds to `kernels`."""

    name: str
    operation: str
    reason: str | None
    shape: tuple[int, ...] = ()
    inputs: Sequence[int] = ()  # the ids of its tensors that came from outside the graph
    seconds: float = 0.0
    kernels: launch.Log | None = None


trail: ContextVar[list[Ran] | None] = ContextVar("trail", default=None)


def apart(work: Callable[..., Any], *args: Any) -> Any:
    """Runs on a new thread, which has the caller's grad and autocast modes but none of its other state:
    inference mode would hide writes, and hooks on saved tensors must not see fake ones."""
    grad, autocast = torch.is_grad_enabled(), _autocast()

    def run() -> Any:
        with torch.set_grad_enabled(grad), torch.autocast("cpu", autocast, autocast is not None):
            return work(*args)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


class _Step:
    """A node, with all that is the same on each call worked out."""

    def __init__(self, node: fx.Node, last_use: dict[fx.Node, fx.Node]) -> None:
        self.node, self.function = node, function_of(node)
        self.dying = [source for source in node.all_input_nodes if last_use[source] is node]
        self.outer = [source for source in node.all_input_nodes if source.op == "placeholder"]
        self._args, self._kwargs = list(node.args), dict(node.kwargs)
        self._varying = [
            (at, arg) for at, arg in (*enumerate(node.args), *node.kwargs.items()) if _varies(arg)
        ]
        shape = tuple(value.shape) if isinstance(value := value_of(node), Tensor) else ()
        self.label = (node.name, node.meta["operation"], node.meta["reason"], shape)
        hidden = node.meta.get("plumbing") or (node.target is operator.getitem and not shape)
        self.listed = bool(node.meta["reason"]) and not hidden

    def run(self, values: dict[fx.Node, Any], constant: Callable[[Any], Any]) -> Any:
        def fetch(argument: Any) -> Any:
            return values[argument] if type(argument) is fx.Node else constant(argument)

        args, kwargs = self._args.copy(), self._kwargs.copy()
        for at, argument in self._varying:
            into: Any = args if type(at) is int else kwargs
            into[at] = (
                values[argument] if type(argument) is fx.Node else fx.node.map_aggregate(argument, fetch)
            )
        return self.function(*args, **kwargs)


def _varies(argument: Any) -> bool:
    leaves: list[Any] = []
    fx.node.map_aggregate(argument, leaves.append)
    return any(isinstance(leaf, fx.Node | Tensor) for leaf in leaves)


class Program:
    def __init__(self, graph: fx.Graph, inputs: Sequence[Any]) -> None:
        """Takes the graph over."""
        with new_fake_mode(), torch.set_grad_enabled(torch.is_grad_enabled()):
            study(graph, inputs)
            rewrite(graph)
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._output = graph.output_node().args[0]
        last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}
        self._steps = [
            _Step(node, last_use) for node in graph.nodes if node.op not in ("placeholder", "output")
        ]
        self.problems = self._rehearse(inputs)

    def _rehearse(self, inputs: Sequence[Any]) -> list[Problem]:
        """The kernels of a forward and a backward pass. Any that this misses compiles when first run."""
        problems: list[Problem] = []
        launch.wanted.set(problems)
        with new_fake_mode(), contextlib.suppress(Exception):
            results = tree_leaves(self([stand_in(each) for each in inputs], constant=stand_in))
            results = [each for each in results if isinstance(each, Tensor) and each.requires_grad]
            torch.autograd.backward(results, [torch.empty_like(each) for each in results])
        return problems

    def __call__(self, inputs: Sequence[Any], constant: Callable[[Any], Any] = lambda value: value) -> Any:
        """`constant` maps the tensors that the graph holds itself."""
        values, ran = dict(zip(self._inputs, inputs, strict=True)), trail.get()
        for step in self._steps:
            kernels: launch.Log = []
            token, start = launch.log.set(kernels), time.perf_counter()
            try:
                values[step.node] = step.run(values, constant)
            finally:
                launch.log.reset(token)
            if ran is not None and (kernels or step.listed):
                given = [id(values[source]) for source in step.outer]
                ran.append(Ran(*step.label, given, time.perf_counter() - start, kernels))
            for source in step.dying:
                del values[source]
        return fx.map_arg(self._output, values.__getitem__)


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided else None
        return value.shape, strides, value.dtype, value.device, value.requires_grad
    return (
        value
        if isinstance(value, int | str | torch.dtype | None) and type(value) is not bool
        else repr(value)
    )


class Programs:
    """Runs a graph through a Program for each kind of input. `trace` makes a new graph from the inputs."""

    def __init__(self, trace: Callable[[Sequence[Any]], fx.Graph]) -> None:
        self._trace = trace
        self._known: dict[Any, Program] = {}

    def __call__(self, *inputs: Any) -> Any:
        return self.program(inputs)(inputs)

    def program(self, inputs: Sequence[Any], also: Any = None) -> Program:
        """`also` is anything else that the graph depends on."""
        threads = torch.get_num_threads()
        key = (also, threads, torch.is_grad_enabled(), _autocast(), *map(_key, inputs))
        if not (found := self._known.get(key)):
            found = apart(lambda: Program(self._trace(inputs), inputs))
            dispatch.compile_ahead([(problem, "auto") for problem in found.problems], threads)
            self._known = dict([*self._known.items(), (key, found)][-_MAX_PROGRAMS:])
        return found


def plumbing(graph: fx.Graph, function: Callable[..., Any], *args: Any) -> fx.Node:
    """A node that is no layer of the model, and so is left out of reports."""
    node = graph.call_function(function, args)
    node.meta["plumbing"] = True
    return node


def _checkpointed(module: fx.GraphModule) -> Callable[..., Any]:
    inner = Programs(lambda inputs: copied(module))
    return lambda *inputs: checkpoint(inner, *inputs, use_reentrant=False)


def copied(module: fx.GraphModule) -> fx.Graph:
    """The module's graph, with its attributes and submodules in place of their names."""
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            copies[node] = operator.attrgetter(node.target)(module)
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "call_module":
            copies[node] = graph.call_function(module.get_submodule(node.target).__call__, args, kwargs)
        elif (
            getattr(node.target, "__name__", "") == "tag_activation_checkpoint" and "context_fn" not in kwargs
        ):
            copies[node] = plumbing(graph, _checkpointed(args[0]), *args[1:])
        else:
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
    return graph
