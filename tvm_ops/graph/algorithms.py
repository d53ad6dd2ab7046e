"""The choice of algorithm for a whole model."""

from dataclasses import replace

from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.problem.arguments import one_of
from tvm_ops.problem.conv import Conv

ALGORITHMS = ("auto", "direct")


def with_algorithm(source: OpenProgram, algorithm: str) -> OpenProgram:
    """With "direct", none of the model's convolutions takes Winograd's algorithm."""
    if one_of("algorithm", algorithm, ALGORITHMS) == "auto":
        return source
    steps = [
        step._replace(algorithm=algorithm) if isinstance(step.problem, Conv) else step
        for step in source.program.steps
    ]
    return replace(source, program=replace(source.program, steps=steps))
