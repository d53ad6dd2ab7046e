"""A whole model as one program for all of its sizes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tvm_ops.problem.sizes import MAX_EXTENT, Extent, evaluator
from tvm_ops.runtime.program import Program, RefusedError, Requirement, check, sized


def stored_as(dtype: str) -> str:
    """The type that kernels take a port's to be."""
    return "uint8" if dtype == "bool" else dtype


class Port(NamedTuple):
    """An input or an output, dense in C order. An open axis has a name in place of its size."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        shape = ", ".join(ascii(size or "?").strip("'") for size in self.shape)
        return f"{self.name!a}: {self.dtype}[{shape}]"

    def check(self, shape: Sequence[int]) -> None:
        """That an input has as many axes as this, and its fixed sizes."""
        fits = len(shape) == len(self.shape) and all(
            given == size if isinstance(size, int) else 1 <= given <= MAX_EXTENT
            for given, size in zip(shape, self.shape, strict=True)
        )
        if not fits:
            raise ValueError(f"input {self} cannot have shape {tuple(shape)}")


class Label(NamedTuple):
    """What the model's file calls a node or a step."""

    name: str
    operation: str


@dataclass(frozen=True)
class OpenProgram:
    """The arguments of its Sizes are the sizes of all axes of all inputs, in order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    output_shapes: tuple[tuple[Extent, ...], ...]
    requirements: tuple[Requirement, ...]  # an earlier one may keep a later one from dividing by zero
    program: Program  # its first values are the inputs
    constants: dict[int, np.ndarray]  # its other inputs
    labels: tuple[Label, ...]  # of its steps

    def tables(self) -> list[np.ndarray]:
        return [table.array(self.constants) for table in self.program.tables]

    def at(self, shapes: Sequence[Sequence[int]]) -> tuple[Program, list[tuple[int, ...]]]:
        """The program with its problems' sizes fixed, and the outputs' shapes. Raises ValueError."""
        value = functools.cache(evaluator([size for shape in shapes for size in shape]))
        try:
            check(self.requirements, value)
        except RefusedError as error:
            raise self.refusal(shapes, error) from None
        steps = [step._replace(problem=sized(step.problem, value)) for step in self.program.steps]
        return replace(self.program, steps=steps), [tuple(map(value, shape)) for shape in self.output_shapes]

    def refusal(self, shapes: Sequence[Sequence[int]], cause: Exception) -> ValueError:
        given = (
            f"input {port.name!a:.120} of shape {tuple(shape)}"
            for port, shape in zip(self.inputs, shapes, strict=True)
        )
        return ValueError(f"the model cannot take {' and '.join(given)}: {cause}")
