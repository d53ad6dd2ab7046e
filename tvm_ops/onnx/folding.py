"""Works out at load what follows from constants alone, such as a weight that its layer normalises."""

import math
from collections.abc import Mapping

import numpy as np

from tvm_ops.graph.lowering import Output
from tvm_ops.graph.passes import lower
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.values import Tensor, Value
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import is_open
from tvm_ops.runtime.program import Program

# Time is paid for from the budget of bytes too.
_BYTES_PER_NODE, _BYTES_PER_TAP, _WORK_PER_BYTE = 64, 4096, 16


def folded(builder: Builder, tensor: Tensor) -> Value:
    """Of a tensor that was made from constants. Kernels still compute it if it is open or costly."""
    nodes = builder.graph.nodes
    if any(map(is_open, tensor.shape)) or not builder.can_spend(_BYTES_PER_NODE * len(nodes)):
        return tensor
    builder.spend(_BYTES_PER_NODE * len(nodes))
    program = lower(nodes, [Output(*builder.dense(tensor), builder.dtype_of(tensor.value))])
    problems = [step.problem for step in program.steps]
    fixed = not any(is_open(extent) for problem in problems for extent in problem.extents)
    if not fixed or not program.inputs.keys() <= builder.constants.keys():
        return tensor
    if not builder.can_spend(2 * (cost := sum(map(_cost, problems)))):
        return tensor
    builder.spend(cost)
    return by_reference(program, builder.constants)[0].reshape(tensor.shape)


def _cost(problem: Problem) -> int:
    taps = math.prod(axis.kernel for axis in getattr(problem, "axes", ()))
    written = sum(operand.nbytes for operand in problem.outputs)
    return int(written + problem.work // _WORK_PER_BYTE + taps * _BYTES_PER_TAP)


def by_reference(program: Program, given: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """The memory of its outputs, with each step done by its problem's definition. `given` goes by value."""
    from tvm_ops import reference

    memory = {buffer: given[value] for value, buffer in program.inputs.items()}
    for table in program.tables:
        memory[table.buffer] = table.array(given)
    for step in program.steps:
        inputs = [
            reference.from_memory(operand, memory[buffer].reshape(operand.memory_shape))
            for operand, buffer in zip(step.problem.inputs, step.reads, strict=True)
        ]
        results = zip(
            step.problem.outputs, step.writes, reference.evaluate(step.problem, inputs), strict=True
        )
        memory |= {buffer: reference.to_memory(operand, result) for operand, buffer, result in results}
    return [memory[buffer] for buffer in program.outputs]
