"""An ONNX file as plain records, with its nodes in an order in which they can run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvm_ops.onnx.errors import Unsupported, quoted
from tvm_ops.onnx.inlining import Function, Inliner, Reference
from tvm_ops.onnx.masked_assignment import with_masks_as_where
from tvm_ops.onnx.nodes import Branch, OnnxNode, in_order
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
class Document:
    """Only the nodes and constants that the outputs depend on. What cannot be read is an `Unsupported`."""

    opset: int
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    constants: dict[str, Any]
    nodes: list[OnnxNode]


def read_document(path: Path) -> Document:
    (model, raw), storage = parsed(path), Storage(path)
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
    functions = {_operator(each, each.name): _function(each, storage) for each in model.functions}
    nodes = [_node(each, storage) for each in graph.node]
    nodes = in_order(Inliner(functions).inlined(nodes) if functions else nodes, given, needed)
    read = needed.union(*((*node.inputs, *node.captured) for node in nodes))
    constants = {
        name: _array(storage, graph.initializer[number], name, raw.get(number))
        for name, number in stored.items()
        if name in read
    }
    if any(node.operator in ("NonZero", "SplitToSequence") for node in nodes):
        nodes = in_order(_without_sequences(with_masks_as_where(nodes, constants)), given, needed)
    return Document(opsets[0], inputs, outputs, constants, nodes)


def _without_sequences(nodes: list[OnnxNode]) -> list[OnnxNode]:
    """Each SequenceAt takes over the SplitToSequence that it reads, so that no value is a sequence."""
    splits = {node.outputs[0]: node for node in nodes if node.operator == "SplitToSequence" and node.inputs}

    def merged(node: OnnxNode) -> OnnxNode:
        if (
            node.operator != "SequenceAt"
            or len(node.inputs) != 2
            or not (split := splits.get(node.inputs[0]))
        ):
            return node
        return replace(
            node, inputs=(split.inputs[0], node.inputs[1], *split.inputs[1:]), attributes=split.attributes
        )

    return list(map(merged, nodes))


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


def _operator(named: Any, operator: str) -> str:
    """Of a node or a function."""
    own = text(operator) if named.domain in _OWN_DOMAINS else f"{text(named.domain)}::{text(operator)}"
    return f"{own}:{text(named.overload)}" if named.overload else own


def _function(function: Any, storage: Storage) -> Function:
    inputs, outputs, name = (
        list(map(text, function.input)),
        list(map(text, function.output)),
        text(function.name),
    )
    defaults = {text(each.name): _attribute(each, storage, name) for each in function.attribute_proto}
    nodes = in_order([_node(each, storage) for each in function.node], inputs, set(outputs))
    return Function(inputs, outputs, defaults, nodes)


def _node(node: Any, storage: Storage) -> OnnxNode:
    outputs, operator = tuple(map(text, node.output)), _operator(node, node.op_type)
    name = text(node.name) or next(iter(outputs), "")
    attributes = {text(each.name): _attribute(each, storage, name) for each in node.attribute}
    return OnnxNode(operator, name, tuple(map(text, node.input)), outputs, attributes)


def _attribute(attribute: Any, storage: Storage, owner: str) -> Any:
    if attribute.ref_attr_name:
        return Reference(text(attribute.ref_attr_name))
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
    return Branch(captured, outputs, constants, in_order(nodes, {*captured, *constants}, set(outputs)))
