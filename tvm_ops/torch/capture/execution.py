"""Computes the outputs of a graph whose inputs are tensors."""

import ctypes
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tvm_ops.dispatch.executable import Executable
from tvm_ops.dispatch.memo import Memo
from tvm_ops.graph.fusion import fuse
from tvm_ops.graph.lowering import Output
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Fusion, Graph, Node
from tvm_ops.graph.passes import lower
from tvm_ops.problem.base import Operand
from tvm_ops.runtime.arrays import address_of, numpy_dtype
from tvm_ops.torch.capture.calls import Linear
from tvm_ops.torch.reference import in_full_precision
from tvm_ops.torch.runtime import arena
from tvm_ops.torch.runtime.availability import UnavailableError, fall_back, loaded
from tvm_ops.torch.runtime.launch import converted
from tvm_ops.torch.runtime.packing import kept_for
from tvm_ops.torch.runtime.tensors import dtype_name, layout_of, spec_of
from tvm_ops.torch.runtime.threads import thread_count


class Timing(NamedTuple):
    values: tuple[int, ...]
    seconds: float
    algorithms: list[str]
    reason: str | None = None


Inputs = Mapping[int, Tensor]


class _LoadedGraph:
    """A graph's program, with its kernels."""

    def __init__(self, nodes: tuple[Node, ...], outputs: tuple[Output, ...], threads: int) -> None:
        self.program = program = lower(nodes, outputs)
        self.sized, self.weights = Executable(program, threads, every_size=True).at(), program.weights()
        self._fixed = [None if table.sources else table.array({}) for table in program.tables]
        self._vectors = {value for table in program.tables for value in table.sources if value is not None}

    def tables(self, inputs: Inputs) -> list[np.ndarray]:
        """They are made for each call, since the per-channel inputs may have changed."""
        buffers = self.program.inputs
        arrays = {
            value: _array_at(inputs[value].data_ptr(), buffers[value].operand) for value in self._vectors
        }
        pairs = zip(self.program.tables, self._fixed, strict=True)
        return [table.array(arrays) if fixed is None else fixed for table, fixed in pairs]


def _array_at(address: int, operand: Operand) -> np.ndarray:
    """A flat view of memory that the caller keeps alive."""
    memory: Any = (ctypes.c_char * operand.nbytes).from_address(address)
    return np.frombuffer(memory, numpy_dtype(operand.dtype))


_graphs = Memo[tuple[tuple[Node, ...], tuple[Output, ...], int], _LoadedGraph]()


def execute(
    nodes: tuple[Node, ...], inputs: Inputs, outputs: tuple[Output, ...], ranks: Sequence[int]
) -> tuple[list[Tensor], list[Timing]]:
    """Each input is dense in its node's layout. `ranks` counts the spatial axes of each output."""
    try:
        return _run(nodes, inputs, outputs, ranks)
    except UnavailableError as error:
        return _Fallback(nodes, inputs, error).run(outputs, ranks)


def _run(
    nodes: tuple[Node, ...], inputs: Inputs, outputs: tuple[Output, ...], ranks: Sequence[int]
) -> tuple[list[Tensor], list[Timing]]:
    key = (nodes, outputs, thread_count())
    graph = loaded(_graphs, key, lambda: _LoadedGraph(*key))
    program, sized = graph.program, graph.sized
    workspace = arena.allocate(sized.workspace_bytes)
    results = []
    for output, buffer, rank in zip(outputs, program.outputs, ranks, strict=True):
        spec = spec_of(buffer.operand, rank)
        results.append(
            spec.resizable() if output.layout or buffer.operand.layout == PLANAR else spec.empty_in_arena()
        )
    kept = [None if value is None else kept_for(inputs[value]) for value in graph.weights]
    tables = graph.tables(inputs)
    addresses = [*[inputs[value].data_ptr() for value in program.inputs], *map(address_of, tables)]
    seconds = sized.run(addresses, [each.data_ptr() for each in results], address_of(workspace), kept)
    timings = []
    for values, group in itertools.groupby(range(len(seconds)), lambda at: program.steps[at].values):
        steps = list(group)
        algorithms = [sized.algorithms[at] for at in steps]
        timings.append(Timing(values, sum([seconds[at] for at in steps]), algorithms))
    return results, timings


class _Fallback:
    """One fusion at a time, with PyTorch wherever a kernel is missing."""

    def __init__(self, nodes: tuple[Node, ...], inputs: Inputs, error: UnavailableError) -> None:
        self.nodes, self.error = nodes, error
        self.tensors = {value: each.detach().view(nodes[value].shape) for value, each in inputs.items()}

    def run(self, outputs: tuple[Output, ...], ranks: Sequence[int]) -> tuple[list[Tensor], list[Timing]]:
        wanted, timings = {output.value: output.layout for output in outputs}, []
        fusions = fuse(self.nodes, wanted)
        last_reader = {source: fusion for fusion in fusions for source in self._sources(fusion)}
        for fusion in fusions:
            timings.append(self._run_fusion(fusion, wanted.get(fusion.result) or CHANNELS_LAST))
            for source in self._sources(fusion):
                if last_reader[source] is fusion and source not in wanted:
                    del self.tensors[source]
        results = []
        for (value, layout, dtype), rank in zip(outputs, ranks, strict=True):
            node = self.nodes[value]
            spec = spec_of(Operand("y", node.shape, dtype or node.dtype, layout or CHANNELS_LAST), rank)
            found = converted(self.tensors[value].view(spec.shape), spec)
            results.append(found.as_strided(spec.shape, spec.strides).detach())
        return results, timings

    def _sources(self, fusion: Fusion) -> list[int]:
        read = (source for value in fusion.values for source in self.nodes[value].inputs)
        return [
            source for source in dict.fromkeys(read) if source is not None and source not in fusion.values
        ]

    def _run_fusion(self, fusion: Fusion, likelier: str) -> Timing:
        graph, numbers, inputs, start = Graph(), {}, {}, time.perf_counter()
        for source in self._sources(fusion):
            node, tensor = self.nodes[source], self.tensors[source]
            if node.inputs and not layout_of(tensor):
                tensor = tensor.contiguous()
            layout = (layout_of(tensor) or PLANAR) if node.inputs else node.operator.layout
            numbers[source] = graph.input(node.shape, dtype_name(tensor.dtype), layout)
            inputs[numbers[source]] = tensor
        for value in fusion.values:
            node = self.nodes[value]
            numbers[value] = graph.add(node.operator, *map(numbers.get, node.inputs))
        for layout in dict.fromkeys((likelier, CHANNELS_LAST, PLANAR)):
            outputs = (Output(numbers[fusion.result], layout),)
            try:
                (self.tensors[fusion.result],), timings = _run(tuple(graph.nodes), inputs, outputs, [3])
            except UnavailableError as error:
                self.error = error
                continue
            algorithms = [name for each in timings for name in each.algorithms]
            return Timing(tuple(fusion.values), time.perf_counter() - start, algorithms)
        # A strict bundle may be older than our linear layers.
        steps = [] if isinstance(fusion.head.operator, Linear) else lower(graph.nodes, outputs).steps
        reason = fall_back(self.error, (step.problem for step in steps))
        self._run_in_pytorch(fusion)
        return Timing(tuple(fusion.values), time.perf_counter() - start, [], reason)

    def _run_in_pytorch(self, fusion: Fusion) -> None:
        for value in fusion.values:
            node = self.nodes[value]
            self.tensors[value] = in_full_precision(node.operator, *map(self.tensors.get, node.inputs))
        for value in fusion.values[:-1]:
            del self.tensors[value]
