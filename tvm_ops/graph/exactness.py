"""Data on which Winograd's rounding, though within the error bound, would change what a network means."""

from dataclasses import replace

import numpy as np

from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.problem.arguments import one_of
from tvm_ops.problem.conv import Conv

ALGORITHMS = ("auto", "direct")
_SAMPLE = 16  # a learnt weight shows itself within its first few values


def counts(weight: np.ndarray) -> bool:
    """Whether a flat weight is all whole numbers, all of one size, or never negative as a blur's is.

    Such a filter counts the cells of a mask, and its users compare the result with zero.
    """
    first = [float(each) for each in weight[:_SAMPLE].tolist()]
    sizes = set(map(abs, first)) - {0.0}
    if len(sizes) > 1 and min(first) < 0 and not all(each.is_integer() for each in sizes):
        return False
    values = weight[weight != 0].astype(np.float32)
    magnitudes = np.abs(values)
    return bool(
        (values > 0).all() or (values == np.rint(values)).all() or (magnitudes == magnitudes[0]).all()
    )


def with_algorithm(source: OpenProgram, algorithm: str) -> OpenProgram:
    """With "direct", none of the model's convolutions takes Winograd's algorithm."""
    if one_of("algorithm", algorithm, ALGORITHMS) == "auto":
        return source
    steps = [
        step._replace(algorithm=algorithm) if isinstance(step.problem, Conv) else step
        for step in source.program.steps
    ]
    return replace(source, program=replace(source.program, steps=steps))
