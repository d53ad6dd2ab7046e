"""An ONNX file as plain records, with its nodes in an order in which they can run."""

import graphlib
import heapq
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_ops.onnx.errors import Unsupported, quoted
from tvm_ops.onnx.parsing import parsed, text
from tvm_ops.onnx.tensors import MAX_RANK, Storage, dtype_of
from tvm_ops.problem.sizes import MAX_EXTENT

OLDEST_OPSET = 11
_OWN_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class ValueInfo:
    """An input or an output. An open axis has a name in place of a size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class OnnxNode:
    """One node. An input or output that is left out is named ""."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def captured(self) -> list[str]:
        """What its branches read from around them."""
        return [
            name for each in self.attributes.values() if isinstance(each, Branch) for name in each.captured
        ]

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({quoted(self.operator)[1:-1]})"


@dataclass(frozen=True, repr=False)
class Branch:
    """One of an If's two graphs."""

    captured: list[str]
    outputs: list[str]
    constants: dict[str, Any]
    nodes: list[OnnxNode]


@dataclass(frozen=True)
class Document:
    """Only the nodes and constants that the outputs depend on. What cannot be read is an `Unsupported`."""

    opset: int
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    constants: dict[str, Any]
    nodes: list[OnnxNode]


def read_document(path: Path) -> Document:
    (model, raw), storage = parsed(path), Storage(path.parent)
    graph = model.graph
    opsets = [each.version for each in model.opset_import if each.domain in _OWN_DOMAINS]
    if not graph.output or not opsets:
        raise ValueError("it is cut short or is no ONNX model: it lacks outputs or an opset")
    if opsets[0] < OLDEST_OPSET:
        raise Unsupported(f"it has opset {opsets[0]}: export it again with {OLDEST_OPSET} or later")
    if graph.sparse_initializer:
        raise Unsupported("sparse weights are not supported")
    stored = {text(each.name): number for number, each in enumerate(graph.initializer)}
    inputs = [_declared(each, "input") for each in graph.input if text(each.name) not in stored]
    outputs = [_declared(each, "output") for each in graph.output]
    given = {*stored, *(each.name for each in inputs)}
    if len(given) < len(graph.initializer) + len(inputs):
        raise ValueError("two of its inputs or weights have the same name")
    needed = {each.name for each in outputs}
    nodes = _ordered([_node(each, storage) for each in graph.node], given, needed)
    needed.update(*((*node.inputs, *node.captured) for node in nodes))
    constants = {
        name: _array(storage, graph.initializer[number], name, raw.get(number))
        for name, number in stored.items()
        if name in needed
    }
    return Document(opsets[0], inputs, outputs, constants, nodes)


def _array(storage: Storage, tensor: Any, name: str, raw: Any = None) -> Any:
    try:
        return storage.array(tensor, raw)
    except Unsupported as error:
        return error.with_traceback(None)
    except ValueError as error:
        raise ValueError(f"tensor {quoted(name)}: {error}") from None


def _declared(value: Any, role: str) -> ValueInfo:
    name, tensor = text(value.name), value.type.tensor_type
    try:
        dtype = dtype_of(tensor.elem_type) if tensor.elem_type or role == "input" else ""
    except ValueError as error:
        raise ValueError(f"{role} {quoted(name)} is not a tensor that can be run: {error}") from None
    shape = tuple(dim.dim_value if dim.dim_value > 0 else text(dim.dim_param) for dim in tensor.shape.dim)
    if len(shape) > MAX_RANK or any(isinstance(size, int) and size > MAX_EXTENT for size in shape):
        raise ValueError(
            f"{role} {quoted(name)} has shape {shape!s:.120}; expected at most {MAX_RANK} axes of at most "
            f"{MAX_EXTENT}"
        )
    return ValueInfo(name, dtype, shape if tensor.HasField("shape") else None)


def _node(node: Any, storage: Storage) -> OnnxNode:
    outputs, operator = tuple(map(text, node.output)), text(node.op_type)
    name = text(node.name) or next(iter(outputs), "")
    if node.domain not in _OWN_DOMAINS:
        operator = f"{text(node.domain)}::{operator}"
    attributes = {text(each.name): _attribute(each, storage, name) for each in node.attribute}
    return OnnxNode(operator, name, tuple(map(text, node.input)), outputs, attributes)


def _attribute(attribute: Any, storage: Storage, owner: str) -> Any:
    match attribute.type:
        case attribute.FLOAT:
            return attribute.f
        case attribute.INT:
            return attribute.i
        case attribute.STRING:
            return text(attribute.s)
        case attribute.FLOATS:
            return list(attribute.floats)
        case attribute.INTS:
            return list(attribute.ints)
        case attribute.TENSOR:
            return _array(storage, attribute.t, owner)
        case attribute.GRAPH if not attribute.g.input:
            return _branch(attribute.g, storage)
    return Unsupported(f"the type of attribute {quoted(text(attribute.name))}")


def _branch(graph: Any, storage: Storage) -> Branch:
    constants = {text(each.name): _array(storage, each, text(each.name)) for each in graph.initializer}
    nodes, outputs = [_node(each, storage) for each in graph.node], [text(each.name) for each in graph.output]
    read = set(outputs).union(*((*node.inputs, *node.captured) for node in nodes))
    captured = sorted(read.difference([""], constants, *(node.outputs for node in nodes)))
    return Branch(captured, outputs, constants, _ordered(nodes, {*captured, *constants}, set(outputs)))


def _ordered(nodes: list[OnnxNode], given: Collection[str], wanted: set[str]) -> list[OnnxNode]:
    """Those that `wanted` depends on, as near the file's order as can be."""
    producer: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producer or name in given:
                raise ValueError(f"{node} makes tensor {quoted(name)}, which already exists")
            producer[name] = number
    sources: dict[int, set[int]] = {}
    pending: list[tuple[str, object]] = [(name, "the graph's output") for name in sorted(wanted)]
    while pending:
        name, reader = pending.pop()
        if name not in producer and name not in given:
            raise ValueError(f"tensor {quoted(name)} is missing, and {reader} needs it")
        if name in producer and producer[name] not in sources:
            node = nodes[producer[name]]
            read = [each for each in (*node.inputs, *node.captured) if each]
            sources[producer[name]] = {producer[each] for each in read if each in producer}
            pending += [(each, node) for each in read]
    sorter, ready, ordered = graphlib.TopologicalSorter(sources), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the graph has a cycle through {nodes[error.args[1][0]]}") from None
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        ordered.append(nodes[number := heapq.heappop(ready)])
        sorter.done(number)
    return ordered
