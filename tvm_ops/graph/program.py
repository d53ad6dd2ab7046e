"""What lowering gives: kernels in order, and the buffers that they read and write."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.fusion import Part


@dataclass(eq=False)
class Buffer:
    """A dense array. Buffers are told apart by identity."""

    operand: Operand


class Piece(NamedTuple):
    """Some channels of a value that is never stored: a convolution computes them from these buffers."""

    part: Part
    buffers: tuple[Buffer, ...]  # the array, and any gamma, beta, mean and variance
    values: tuple[int, ...] = ()  # the nodes that it stands for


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


@dataclass(frozen=True)
class Program:
    """Any buffer that is not an input, a table or an output lies in the workspace."""

    inputs: dict[int, Buffer]  # by value
    tables: list[Table]
    steps: list[Step]
    outputs: list[Buffer]
