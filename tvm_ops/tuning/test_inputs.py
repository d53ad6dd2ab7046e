"""Seeded arrays to time a problem's kernels on, and the check of what a kernel leaves in them."""

import functools
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from tvm_ops import reference
from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.conv import Conv, is_half
from tvm_ops.reference.base import Sample
from tvm_ops.runtime import limits, memory


def check_room(problem: Problem, what: str) -> None:
    """TestInputs holds each input twice. A check holds three of each output, and a difference in float64."""
    outputs = sum(3 * operand.nbytes + 8 * operand.elements for operand in problem.outputs)
    limits.check_fits(2 * sum(operand.nbytes for operand in problem.inputs) + outputs, what)


class TestInputs:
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
        """Without any moments, whose reference would need the whole result."""
        problem = self.problem
        if _has_moments(problem):
            problem = replace(problem, epilogue=replace(problem.epilogue, moment_groups=0))
        return reference.sample(problem, self._logical)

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

    def check(self, results: list[np.ndarray], *baselines: list[np.ndarray]) -> str | None:
        """What is wrong with these results, or None.

        The reference covers a sample. The rest must have been written, and agree with other kernels' results.
        """
        half = is_half(self.problem)
        for operand, (index, want), got, *others in zip(
            self.problem.outputs, self._samples, results, *baselines, strict=False
        ):
            bound = reference.error_bound(operand, half)
            # A kernel that updates part of an array leaves the rest blank, as its reference says.
            if not np.isfinite(got).all() and np.isfinite(want).all():
                return f"part of {operand.name} is unwritten or not finite"
            if wrong := reference.mismatch(got[index], want, bound):
                return wrong
            if half and (wrong := reference.rms_mismatch(operand, got[index], want)):
                return wrong
            limit = 2 * bound * float(np.abs(got).max(where=np.isfinite(got), initial=0))
            if any(_largest_difference(got, other) > limit for other in others):
                return f"{operand.name} differs from the previous plan's"
        return _error_in_moments(self.problem.outputs[0], *results) if _has_moments(self.problem) else None


def _has_moments(problem: Problem) -> TypeGuard[Conv]:
    return isinstance(problem, Conv) and bool(problem.epilogue.moment_groups)


def _error_in_moments(
    target: Operand, values: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> str | None:
    """By the result that they describe. A mean near zero is only as exact as the values in it."""
    runs = values.astype(np.float64, order="C").reshape(len(mean), -1)
    largest = max(runs.max(), -runs.min())
    for name, got, want, scale in (
        ("mean", mean, runs.mean(axis=1), largest),
        ("variance", variance, np.array([run.var() for run in runs]), largest**2),
    ):
        if not (np.abs(got - want) <= reference.error_bound(target) * scale).all():
            return f"{name} is not that of {target.name}"
    return None


def _largest_difference(first: np.ndarray, second: np.ndarray) -> float:
    difference = np.subtract(first, second, dtype=np.float64)
    return float(np.fmax.reduce(np.abs(difference, out=difference), axis=None, initial=0))


def _aligned(operand: Operand, content: np.ndarray) -> np.ndarray:
    array = (
        memory.allocate(operand.nbytes)[: operand.nbytes].view(operand.dtype).reshape(operand.memory_shape)
    )
    array[...] = content
    return array
