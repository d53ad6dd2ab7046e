"""What the executor runs: kernels in order, and the buffers that they read and write."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent, is_open


@dataclass(eq=False)
class Buffer:
    """A dense array. Buffers are told apart by identity."""

    operand: Operand


class Step(NamedTuple):
    problem: Problem
    algorithm: str
    reads: tuple[Buffer, ...]  # the problem's inputs, its weight unpacked
    writes: tuple[Buffer, ...]
    values: tuple[int, ...]  # the nodes that it serves
    in_place: bool = False  # whether its first output may take the memory of its first input


class Table(NamedTuple):
    """A small vector that follows from per-channel inputs alone, so that it is made before any step runs."""

    buffer: Buffer
    make: Callable[..., np.ndarray]
    sources: tuple[int | None, ...]  # the inputs whose arrays `make` takes

    def array(self, inputs: Mapping[int, np.ndarray]) -> np.ndarray:
        made = np.empty(self.buffer.operand.shape, self.buffer.operand.dtype)
        with np.errstate(all="ignore"):
            made[:] = self.make(
                *[None if at is None else inputs[at].astype(np.float64) for at in self.sources]
            )
        return made


class Requirement(NamedTuple):
    """That left == right, or else that left <= right. `failure` is followed by those two in an error."""

    left: Extent
    right: Extent
    equal: bool
    failure: str


class RefusedError(ValueError):
    """The program does not take these sizes."""


def check(requirements: Iterable[Requirement], value: Callable[[Extent], int]) -> None:
    for left, right, equal, failure in requirements:
        if value(left) > value(right) or (equal and value(left) < value(right)):
            raise RefusedError(f"{failure} ({value(left)} against {value(right)})")


def sized(problem: Problem, value: Callable[[Extent], int]) -> Problem:
    """The very problem, if none of its extents is open."""
    extents = problem.extents
    return problem.with_extents(list(map(value, extents))) if any(map(is_open, extents)) else problem


def weight_place(problem: Problem) -> int | None:
    """Among its inputs, that of the one that its kernel packs."""
    return next((at for at, operand in enumerate(problem.inputs) if operand.name == "weight"), None)


@dataclass(frozen=True)
class Program:
    """Any buffer that is not an input, a table or an output lies in the workspace."""

    inputs: dict[int, Buffer]  # by value
    tables: list[Table]
    steps: list[Step]
    outputs: list[Buffer]

    @staticmethod
    def of_one(problem: Problem, algorithm: str) -> "Program":
        reads, writes = tuple(map(Buffer, problem.inputs)), tuple(map(Buffer, problem.outputs))
        return Program(dict(enumerate(reads)), [], [Step(problem, algorithm, reads, writes, ())], [*writes])

    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and the last step that use each buffer. They hold for any sizes."""
        found: dict[Buffer, tuple[int, int]] = {}
        for number, step in enumerate(self.steps):
            for buffer in (*step.reads, *step.writes):
                found[buffer] = (found.get(buffer, (number,))[0], number)
        return found

    def working(self) -> dict[Buffer, tuple[int, int]]:
        """The lifetimes of the buffers in the workspace."""
        outside = {*self.inputs.values(), *self.outputs, *(table.buffer for table in self.tables)}
        return {buffer: life for buffer, life in self.lifetimes().items() if buffer not in outside}

    def weights(self) -> list[int | None]:
        """For each step, the input that its kernel packs."""
        values = {buffer: value for value, buffer in self.inputs.items()}
        places = ((step, weight_place(step.problem)) for step in self.steps)
        return [None if at is None else values.get(step.reads[at]) for step, at in places]
