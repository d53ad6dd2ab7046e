"""From an ONNX file to a program with open sizes."""

import collections
import contextlib
import os
from collections.abc import MutableMapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvm_ops.graph.lowering import Output
from tvm_ops.graph.open_program import Label, OpenProgram, Port
from tvm_ops.graph.passes import lower
from tvm_ops.machine.system import plain_arithmetic
from tvm_ops.onnx import operators  # noqa: F401  (it fills the registry)
from tvm_ops.onnx.budget import Budget
from tvm_ops.onnx.building import Builder, held_as
from tvm_ops.onnx.document import Document, ValueInfo, read_document
from tvm_ops.onnx.element_types import feeding_layers, result_type
from tvm_ops.onnx.errors import Unsupported, quoted, supported
from tvm_ops.onnx.evaluation import EVALUATED, evaluated
from tvm_ops.onnx.folding import Folding
from tvm_ops.onnx.inputs import added_input
from tvm_ops.onnx.nodes import Branch, OnnxNode
from tvm_ops.onnx.operators.formulas import calculated, converted
from tvm_ops.onnx.operators.ranges import computed_sizes
from tvm_ops.onnx.quantized_layers import join_quantized_layers
from tvm_ops.onnx.registry import ON_KNOWN, ON_TENSORS, PATTERNS, check_node
from tvm_ops.onnx.tensors import MAX_RANK
from tvm_ops.onnx.values import Origin, Tensor, Value, is_constant
from tvm_ops.problem.sizes import is_open

_READ_ONLY_SHAPES = ("Shape", "Size")


def read_model(path: str | os.PathLike[str], as_pytorch: bool = False) -> OpenProgram:
    """Raises ValueError for a model that is malformed, or that needs what no kernel does.

    With `as_pytorch`, a node means what PyTorch exported as it, where that is not what ONNX specifies.
    """
    try:
        return Importer(read_document(Path(path)), as_pytorch).program()
    except ValueError as error:
        raise ValueError(f"cannot load {os.fspath(path)}: {error}") from None


def _reader(node: OnnxNode, on_tensors: bool) -> Any:
    tables = (ON_TENSORS, ON_KNOWN) if on_tensors else (ON_KNOWN, ON_TENSORS)
    if not (function := tables[0].get(node.operator) or tables[1].get(node.operator)):
        raise Unsupported()
    check_node(node, function)
    return function


def _check_cells(*values: Any) -> None:
    if any(isinstance(each, Tensor) and 0 in each.shape for each in values):
        raise ValueError("an axis would be empty (1 against 0)")


def _in_type(value: Value, dtype: str) -> tuple[Value, str]:
    """What follows from open sizes comes out as int64 if it turns out not to depend on them."""
    strayed = isinstance(value, np.ndarray) and value.dtype == np.int64 and dtype not in ("", "int64")
    return value.astype(dtype) if strayed else value, dtype  # type: ignore[union-attr]


class Importer:
    """After it is made, `values` holds what each output's name stands for."""

    def __init__(self, document: Document, as_pytorch: bool = False) -> None:
        self._document = document
        arrays = [*document.constants.values(), *(v for n in document.nodes for v in n.attributes.values())]
        stored = sum({id(each): each.nbytes for each in arrays if isinstance(each, np.ndarray)}.values())
        self._builder = Builder(document.opset, Budget(stored), as_pytorch)
        self._folding = Folding(self._builder)
        self._readers: dict[str, list[OnnxNode]] = collections.defaultdict(list)
        self._note_readers(document.nodes)
        self._output_names = {each.name for each in document.outputs}
        self._feeding_layers = feeding_layers(document.nodes, self._readers, self._output_names)
        self._types = {each.name: each.dtype for each in document.inputs}
        self._note_types(document.constants)
        self._refused: dict[str, list[str]] = {}  # the nodes, by what they need
        self.values: MutableMapping[str, Any] = dict(document.constants)
        # They are the graph's first values.
        self._inputs = [
            added_input(self._builder, each, self._readers, document.constants) for each in document.inputs
        ]
        for declared, tensor in zip(document.inputs, self._inputs, strict=True):
            truths = declared.dtype == "bool"
            self._bind(
                declared.name, calculated(self._builder, "1 x0 0 equal sub", tensor) if truths else tensor
            )
        last_readers = {name: node for node in document.nodes for name in (*node.inputs, *node.captured)}
        with np.errstate(all="ignore"), plain_arithmetic():
            for node in document.nodes:
                self._read(node)
                for name in (*node.inputs, *node.captured):
                    if last_readers[name] is node and name not in self._output_names:
                        self.values.pop(name, None)  # which frees an array that was only a step to another
        if self._refused:
            needs = (
                f"{need} (node {quoted(names[0])}{f' and {len(names) - 1} more' * (len(names) > 1)})"
                for need, names in self._refused.items()
            )
            raise Unsupported(f"these operators are not supported: {'; '.join(needs)}")

    def _note_readers(self, nodes: list[OnnxNode]) -> None:
        for node in nodes:
            for name in (*node.inputs, *node.captured) if node.operator not in _READ_ONLY_SHAPES else ():
                self._readers[name].append(node)

    def _note_types(self, constants: dict[str, Any]) -> None:
        self._types |= {
            name: each.dtype.name for name, each in constants.items() if isinstance(each, np.ndarray)
        }

    def _bind(self, name: str, value: Value) -> None:
        self.values[name] = value
        if isinstance(value, Tensor) and len(self._readers[name]) + (name in self._output_names) > 1:
            self._builder.shared.add(value.value)

    def _read(self, node: OnnxNode) -> None:
        builder, spent = self._builder, self._builder.budget.spent
        builder.label, builder.place = Label(node.name, node.operator), f"at {node}"
        try:
            if any(name and name not in self.values for name in (*node.inputs, *node.captured)):
                _reader(node, True)  # what follows a refused node cannot be read, but may be refused too
                return
            results = self._results(node, [supported(self.values.get(name)) for name in node.inputs])
            if results and isinstance(results[0][0], np.ndarray) and node.operator != "If":
                builder.budget.refund_with(results[0][0], builder.budget.spent - spent)
            if results is not None:
                self._bind_outputs(node, results)
        except Unsupported as error:
            need = quoted(node.operator)[1:-1] + (f" with {error}" if error.args else "")
            self._refused.setdefault(need, []).append(node.name)
        except ValueError as error:
            raise ValueError(f"{node}: {error}") from None

    def _results(self, node: OnnxNode, inputs: list[Any]) -> list[tuple[Value, str]] | None:
        """With their types: by the node's reader, or else by the onnx package if the inputs are constants."""
        try:
            return self._applied(node, inputs)
        except Unsupported:
            # It may take an array in place of a tensor of constants, or the reverse for open sizes.
            if any(map(self._folding.is_unfolded, inputs)):
                inputs = self._folding.forced(inputs)
                with contextlib.suppress(Unsupported):
                    return self._applied(node, inputs)
            sizes = [at for at, x in enumerate(inputs) if isinstance(x, np.ndarray) and not is_constant(x)]
            for last in sorted({*sizes[:1], *sizes[-1:]}):  # later ones may be a shape, which must stay known
                with contextlib.suppress(ValueError):
                    computed = map(self._computed, node.inputs[: last + 1], inputs)
                    return self._applied(node, [*computed, *inputs[last + 1 :]])
            if node.operator not in EVALUATED or not all(x is None or is_constant(x) for x in inputs):
                raise
        arrays = evaluated(node, inputs, self._builder.opset, self._builder.budget)
        return [(each, each.dtype.name) for each in arrays]

    def _computed(self, name: str, value: Any) -> Any:
        """Numbers that depend on open sizes, as a tensor."""
        if isinstance(value, np.ndarray) and value.dtype == object:
            return computed_sizes(self._builder, value, held_as(self._types[name]))
        return value

    def _applied(self, node: OnnxNode, inputs: list[Any]) -> list[tuple[Value, str]] | None:
        operands = self._folding.operands(node.operator, inputs)
        on_tensors = any(isinstance(each, Tensor) for each in operands)
        function = _reader(node, on_tensors)
        if on_tensors and node.operator not in ON_TENSORS:
            raise Unsupported("the values of an input")
        if node.operator not in ("Concat", *_READ_ONLY_SHAPES):
            _check_cells(*operands)
        self._builder.results = len(node.outputs)
        self._builder.types = types = [self._types.get(name, "") for name in node.inputs]
        self._builder.feeds_layers = self._feeding_layers >= {*node.outputs}
        try:
            pattern = PATTERNS.get(node.operator) if on_tensors else None
            made = pattern and pattern(self._builder, *operands)
            made = made or function(self._builder, *operands, **node.attributes)
        except (ArithmeticError, IndexError, TypeError) as error:
            if on_tensors:
                raise
            raise ValueError(error) from None  # NumPy has checked the constants
        if isinstance(made, Branch):
            return self._results_of(made, node)
        values = [
            self._folding.result(each, operands) for each in (made if isinstance(made, list) else [made])
        ]
        if values[0] is made and isinstance(made, Tensor) and not any(made is each for each in inputs):
            self._builder.origins.setdefault(made, Origin(node.operator, tuple(inputs), node.attributes))
        values = [each if isinstance(each, Tensor) else np.asarray(each) for each in values]
        return [
            _in_type(each, result_type(node, types, each, self._builder.dtype_of(each))) for each in values
        ]

    def _bind_outputs(self, node: OnnxNode, results: list[tuple[Value, str]]) -> None:
        for number, name in enumerate(node.outputs):
            if name and number < len(results):
                value, self._types[name] = results[number]
                if value.ndim > MAX_RANK:
                    raise Unsupported(f"more than {MAX_RANK} axes")
                self._bind(name, value)
            elif name and (self._readers[name] or name in self._output_names):
                raise Unsupported(f"its output number {number + 1} in use")

    def _results_of(self, branch: Branch, owner: OnnxNode) -> list[tuple[Value, str]] | None:
        """With their types. None if one of its nodes is refused."""
        self._note_readers([*branch.nodes, replace(owner, inputs=tuple(branch.outputs), attributes={})])
        self._note_types(branch.constants)
        around = self.values
        self.values = inside = collections.ChainMap(dict(branch.constants), around)
        try:
            for node in branch.nodes:
                self._read(node)
        finally:
            self.values = around
        if not all(name in inside for name in branch.outputs):
            return None
        return [(supported(inside[name]), self._types[name]) for name in branch.outputs]

    def program(self) -> OpenProgram:
        builder, document = self._builder, self._document
        tensors, leaving = zip(*map(self._output, document.outputs), strict=True)
        join_quantized_layers(builder, {output.value for output in leaving})
        program = lower(builder.finished_nodes(), leaving)

        pairs = zip(self._inputs, document.inputs, strict=True)
        axes = {
            size: str(name) for x, own in pairs for size, name in zip(x.shape, own.shape or (), strict=True)
        }

        def port(declared: ValueInfo, tensor: Tensor) -> Port:
            given = declared.shape if len(declared.shape or ()) == tensor.ndim else None
            names = (each if isinstance(each, str) else "" for each in given or [""] * tensor.ndim)
            shape = (
                (axes.get(extent) or name or "?") if is_open(extent) else extent
                for extent, name in zip(tensor.shape, names, strict=True)
            )
            return Port(declared.name, self._port_type(declared), tuple(shape))

        def label(values: tuple[int, ...]) -> Label:
            labels = [builder.labels.get(value, Label("", "constant")) for value in values]
            head = next((each for each in labels if each.operation.startswith("Conv")), labels[0])
            return Label(head.name, "+".join(each.operation for each in labels))

        return OpenProgram(
            tuple(map(port, document.inputs, self._inputs)),
            tuple(map(port, document.outputs, tensors)),
            tuple(tensor.shape for tensor in tensors),
            tuple(builder.requirements.values()),
            program,
            {value: array for value, array in builder.constants.items() if value in program.inputs},
            tuple(label(step.values) for step in program.steps),
        )

    def _port_type(self, declared: ValueInfo) -> str:
        return declared.dtype or self._types.get(declared.name, "")

    def _output(self, declared: ValueInfo) -> tuple[Tensor, Output]:
        builder, value, dtype = self._builder, self.values[declared.name], self._port_type(declared)
        builder.label, builder.place = Label(declared.name, "output"), f"at output {quoted(declared.name)}"
        try:
            tensor = builder.tensor(self._computed(declared.name, supported(value)))
            _check_cells(tensor)
            if builder.dtype_of(tensor) != held_as(dtype):
                raise Unsupported(f"{builder.dtype_of(tensor)} values to leave as {dtype}")
            if dtype == "bool":
                tensor, dtype = builder.tensor(converted(builder, tensor, "uint8")), "uint8"
            return tensor, Output(*builder.dense(tensor), dtype)
        except Unsupported as error:
            raise Unsupported(f"output {quoted(declared.name)} is not supported: it needs {error}") from None
