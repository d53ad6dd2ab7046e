"""Runs a problem's default kernel on arrays."""

from tvm_ops import reference
from tvm_ops.dispatch import run_problem


def run(problem, inputs):
    dense = [reference.to_memory(*pair) for pair in zip(problem.inputs, inputs, strict=True)]
    results = run_problem(problem, dense)
    return [reference.from_memory(*pair) for pair in zip(problem.outputs, results, strict=True)]
