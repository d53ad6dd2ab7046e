"""Works out at load what follows from constants alone, such as a weight that its layer normalises."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_ops.graph.lowering import Output
from tvm_ops.graph.passes import lower
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.values import Extents, Tensor, Value, is_constant
from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import is_open
from tvm_ops.runtime.program import Program

# Time is paid for from the budget of bytes too.
_BYTES_PER_NODE, _BYTES_PER_TAP, _WORK_PER_BYTE = 64, 4096, 16
_LARGE_CELLS, _MOST_GROWTH = 1 << 18, 4
_BROADCASTING = {
    "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mul",
    "Or", "Sub", "Where",
}  # fmt: skip


class Folding:
    """Decides which results of constants become arrays.

    A large one that small arrays broadcast to, such as the mask of each pair of tokens, stays a tensor, as
    does what follows from it. Kernels then work it out as they read, or a fusion takes the small arrays.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._unfolded: dict[int, int] = {}  # by value, the cells of the arrays that it comes from

    def is_unfolded(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.value in self._unfolded

    def operands(self, operator: str, inputs: list[Any]) -> list[Any]:
        """For a node's reader. The first is made a tensor if the result is to stay one."""
        if operator not in _BROADCASTING or not all(map(is_constant, inputs)):
            return inputs
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        if not self._outgrows(shape, inputs):
            return inputs
        first = self._builder.tensor(inputs[0])
        self._unfolded[first.value] = inputs[0].size
        return [first, *inputs[1:]]

    def result(self, made: Value, operands: Sequence[Any]) -> Value:
        """Of a node whose reader gave that."""
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if not isinstance(made, Tensor) or not all(map(self.is_unfolded, tensors)):
            return made
        if tensors and not any(map(is_open, made.shape)) and self._outgrows(made.shape, operands):
            self._unfolded[made.value] = self._source_cells(operands)
            return made
        return _folded(self._builder, made)

    def forced(self, inputs: Sequence[Any]) -> list[Any]:
        """For a reader that needs an array after all."""
        return [_folded(self._builder, each) if self.is_unfolded(each) else each for each in inputs]

    def _source_cells(self, operands: Sequence[Any]) -> int:
        given = (each for each in operands if each is not None)
        return sum(self._unfolded[each.value] if isinstance(each, Tensor) else each.size for each in given)

    def _outgrows(self, shape: Extents, operands: Sequence[Any]) -> bool:
        return bool(math.prod(shape) > max(_LARGE_CELLS, _MOST_GROWTH * self._source_cells(operands)))


def _folded(builder: Builder, tensor: Tensor) -> Value:
    """Of a tensor that was made from constants. Kernels still compute it if it is open or costly."""
    nodes = builder.graph.nodes
    if any(map(is_open, tensor.shape)) or not builder.budget.allows(_BYTES_PER_NODE * len(nodes)):
        return tensor
    builder.spend(_BYTES_PER_NODE * len(nodes))
    program = lower(nodes, [Output(*builder.dense(tensor), builder.dtype_of(tensor.value))])
    problems = [step.problem for step in program.steps]
    fixed = not any(is_open(extent) for problem in problems for extent in problem.extents)
    if not fixed or not program.inputs.keys() <= builder.constants.keys():
        return tensor
    if not builder.budget.allows(2 * (cost := sum(map(_cost, problems)))):
        return tensor
    builder.spend(cost)
    return by_reference(program, builder.constants)[0].reshape(tensor.shape)


def _cost(problem: Problem) -> int:
    taps = math.prod(axis.kernel for axis in getattr(problem, "axes", ()))
    written = sum(operand.nbytes for operand in problem.outputs)
    return int(written + problem.work // _WORK_PER_BYTE + taps * _BYTES_PER_TAP)


def _start_of(array: np.ndarray, operand: Operand) -> np.ndarray:
    """A product's operand ends with the last element that it reads."""
    return array.reshape(-1)[: operand.elements].reshape(operand.memory_shape)


def by_reference(program: Program, given: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """The memory of its outputs, with each step done by its problem's definition. `given` goes by value."""
    from tvm_ops import reference

    memory = {buffer: given[value] for value, buffer in program.inputs.items()}
    for table in program.tables:
        memory[table.buffer] = table.array(given)
    for step in program.steps:
        inputs = [
            reference.from_memory(operand, _start_of(memory[buffer], operand))
            for operand, buffer in zip(step.problem.inputs, step.reads, strict=True)
        ]
        results = zip(
            step.problem.outputs, step.writes, reference.evaluate(step.problem, inputs), strict=True
        )
        memory |= {buffer: reference.to_memory(operand, result) for operand, buffer, result in results}
    return [memory[buffer] for buffer in program.outputs]
