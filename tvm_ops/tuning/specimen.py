"""Seeded arrays to time a problem's kernels on, and the check of what a kernel leaves in them."""

import functools

import numpy as np

from tvm_ops import reference
from tvm_ops.problem.base import Operand, Problem
from tvm_ops.reference.base import Sample
from tvm_ops.runtime import limits, memory


def check_room(problem: Problem, what: str) -> None:
    """A specimen holds each input twice. A check holds three of each output, and a difference in float64."""
    outputs = sum(3 * operand.nbytes + 8 * operand.elements for operand in problem.outputs)
    limits.check_fits(2 * sum(operand.nbytes for operand in problem.inputs) + outputs, what)


class Specimen:
    def __init__(self, problem: Problem) -> None:
        check_room(problem, "timing this pass")
        self.problem = problem
        self._logical = reference.make_inputs(problem)
        self.inputs = list(
            map(_aligned, problem.inputs, map(reference.to_memory, problem.inputs, self._logical))
        )
        self.outputs = [_aligned(operand, reference.blank(operand)) for operand in problem.outputs]

    @functools.cached_property
    def _samples(self) -> tuple[Sample, ...]:
        return reference.sample(self.problem, self._logical)

    @property
    def addresses(self) -> list[int]:
        return [array.ctypes.data for array in (*self.inputs, *self.outputs)]

    def take_results(self) -> list[np.ndarray]:
        """Logical copies of the outputs, which are left blank for the next kernel."""
        results = []
        for operand, output in zip(self.problem.outputs, self.outputs, strict=True):
            results.append(reference.from_memory(operand, output.copy()))
            output[...] = reference.blank(operand)
        return results

    def fault(self, results: list[np.ndarray], *witnesses: list[np.ndarray]) -> str | None:
        """What is wrong with these results, or None.

        The reference covers a sample. The rest must have been written, and agree with other kernels' results.
        """
        for operand, (index, want), got, *others in zip(
            self.problem.outputs, self._samples, results, *witnesses, strict=True
        ):
            bound = reference.error_bound(operand)
            if not np.isfinite(got).all():
                return f"part of {operand.name} is unwritten or not finite"
            if wrong := reference.mismatch(got[index], want, bound):
                return wrong
            limit = 2 * bound * float(np.abs(got).max())
            if any(_largest_difference(got, other) > limit for other in others):
                return f"{operand.name} differs from the previous plan's"
        return None


def _largest_difference(first: np.ndarray, second: np.ndarray) -> float:
    difference = np.subtract(first, second, dtype=np.float64)
    return float(np.abs(difference, out=difference).max())


def _aligned(operand: Operand, content: np.ndarray) -> np.ndarray:
    array = (
        memory.allocate(operand.nbytes)[: operand.nbytes].view(operand.dtype).reshape(operand.memory_shape)
    )
    array[...] = content
    return array
