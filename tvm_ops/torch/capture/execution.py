"""Computes the outputs of a graph whose inputs are tensors."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from tvm_ops.graph.fusion import Task, fuse
from tvm_ops.graph.lowering import Output, lower
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Graph, Node
from tvm_ops.graph.running import Runner
from tvm_ops.problem.base import Operand
from tvm_ops.torch.reference import in_full_precision
from tvm_ops.torch.runtime import arena
from tvm_ops.torch.runtime.availability import UnavailableError, fall_back, loaded
from tvm_ops.torch.runtime.launch import converted
from tvm_ops.torch.runtime.packing import packed_forms
from tvm_ops.torch.runtime.tensors import dtype_name, layout_of, spec_of
from tvm_ops.torch.runtime.threads import thread_count


class Timing(NamedTuple):
    values: tuple[int, ...]
    seconds: float
    algorithms: list[str]
    reason: str | None = None


Inputs = Mapping[int, Tensor]


def execute(
    nodes: tuple[Node, ...], inputs: Inputs, outputs: tuple[Output, ...], ranks: Sequence[int]
) -> tuple[list[Tensor], list[Timing]]:
    """Each input is dense in its node's layout. `ranks` counts the spatial axes of each output."""
    try:
        return _run(nodes, inputs, outputs, ranks, False)
    except UnavailableError as error:
        return _Piecemeal(nodes, inputs, error).run(outputs, ranks)


def _run(
    nodes: tuple[Node, ...], inputs: Inputs, outputs: tuple[Output, ...], ranks: Sequence[int], basic: bool
) -> tuple[list[Tensor], list[Timing]]:
    threads = thread_count()
    runner = loaded((nodes, outputs, basic, threads), lambda: Runner(lower(nodes, outputs, basic), threads))
    program = runner.program
    addresses = {value: inputs[value].data_ptr() for value in program.inputs}
    workspace = arena.allocate(runner.workspace_bytes)
    results = []
    for output, buffer, rank in zip(outputs, program.outputs, ranks, strict=True):
        spec = spec_of(buffer.operand, rank)
        results.append(
            spec.resizable() if output.layout or buffer.operand.layout == PLANAR else spec.empty_in_arena()
        )
    packed = {
        value: packed_forms(inputs[value], runner.solvers[step].packed_bytes)
        for step, value in runner.weights.items()
    }
    targets = [each.data_ptr() for each in results]
    seconds = runner.run(addresses, runner.tables(addresses), targets, workspace.ctypes.data, packed)
    timings = []
    for values, group in itertools.groupby(range(len(seconds)), lambda at: program.steps[at].values):
        steps = list(group)
        algorithms = [runner.solvers[at].choice.plan.algorithm for at in steps]
        timings.append(Timing(values, sum([seconds[at] for at in steps]), algorithms))
    return results, timings


class _Piecemeal:
    """Task by task, with only the fusions that every bundle has, and PyTorch wherever a kernel is missing."""

    def __init__(self, nodes: tuple[Node, ...], inputs: Inputs, error: UnavailableError) -> None:
        self.nodes, self.error = nodes, error
        self.tensors = {value: each.detach().view(nodes[value].shape) for value, each in inputs.items()}

    def run(self, outputs: tuple[Output, ...], ranks: Sequence[int]) -> tuple[list[Tensor], list[Timing]]:
        wanted, timings = {output.value: output.layout for output in outputs}, []
        tasks = fuse(self.nodes, wanted, basic=True)
        last_reader = {source: task for task in tasks for source in self._sources(task)}
        for task in tasks:
            timings.append(self._run_task(task, wanted.get(task.result) or CHANNELS_LAST))
            for source in self._sources(task):
                if last_reader[source] is task and source not in wanted:
                    del self.tensors[source]
        results = []
        for (value, layout, dtype), rank in zip(outputs, ranks, strict=True):
            node = self.nodes[value]
            spec = spec_of(Operand("y", node.shape, dtype or node.dtype, layout or CHANNELS_LAST), rank)
            found = converted(self.tensors[value].view(spec.shape), spec)
            results.append(found.as_strided(spec.shape, spec.strides).detach())
        return results, timings

    def _sources(self, task: Task) -> list[int]:
        read = (source for value in task.values for source in self.nodes[value].inputs)
        return [source for source in dict.fromkeys(read) if source is not None and source not in task.values]

    def _run_task(self, task: Task, likelier: str) -> Timing:
        graph, numbers, inputs, start = Graph(), {}, {}, time.perf_counter()
        for source in self._sources(task):
            node, tensor = self.nodes[source], self.tensors[source]
            if node.inputs and not layout_of(tensor):
                tensor = tensor.contiguous()
            layout = (layout_of(tensor) or PLANAR) if node.inputs else node.operator.layout
            numbers[source] = graph.input(node.shape, dtype_name(tensor.dtype), layout)
            inputs[numbers[source]] = tensor
        for value in task.values:
            node = self.nodes[value]
            numbers[value] = graph.add(node.operator, *map(numbers.get, node.inputs))
        for layout in dict.fromkeys((likelier, CHANNELS_LAST, PLANAR)):
            outputs = (Output(numbers[task.result], layout),)
            try:
                (self.tensors[task.result],), timings = _run(tuple(graph.nodes), inputs, outputs, [3], True)
            except UnavailableError as error:
                self.error = error
                continue
            algorithms = [name for each in timings for name in each.algorithms]
            return Timing(tuple(task.values), time.perf_counter() - start, algorithms)
        reason = fall_back(self.error, (step.problem for step in lower(graph.nodes, outputs, True).steps))
        self._run_in_pytorch(task)
        return Timing(tuple(task.values), time.perf_counter() - start, [], reason)

    def _run_in_pytorch(self, task: Task) -> None:
        for value in task.values:
            node = self.nodes[value]
            self.tensors[value] = in_full_precision(node.operator, *map(self.tensors.get, node.inputs))
        for value in task.values[:-1]:
            del self.tensors[value]
