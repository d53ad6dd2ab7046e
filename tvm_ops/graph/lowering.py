"""From nodes to steps. Here layouts are chosen, and like fusion they do not depend on sizes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.fusion import Task, fuse, without_empty_padding, without_zero_padding
from tvm_ops.graph.memory_plan import reuse_buffers
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Input, Node, computed_in
from tvm_ops.graph.program import Buffer, Piece, Program, Step, Table
from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.fusion import Part


class Output(NamedTuple):
    value: int
    layout: str | None = PLANAR  # None is whichever needs no copy
    dtype: str | None = None  # None is the type that it is computed in


class Lowering:
    """What an operator's `lower` builds its steps with."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Output], tasks: Sequence[Task]) -> None:
        self.nodes = nodes
        self._program = Program({}, [], [], [])
        self._stored: dict[int, Buffer] = {}
        self._pieces: dict[int, list[Piece]] = {}
        self.moments: dict[int, tuple[int, Buffer, Buffer]] = {}  # by value: groups, mean and variance
        self._converted: dict[tuple[int, str, str], Buffer] = {}
        self._serving: tuple[int, ...] = ()
        self._outputs = {output.value: output for output in outputs}
        # Only a convolution changes layout for free, so the last one writes the layout that leaves.
        self._leaving: dict[int, str] = {}
        for task in reversed(tasks):
            if task.result in self._outputs:
                self._leaving[task.result] = self._outputs[task.result].layout or CHANNELS_LAST
            elif not any(isinstance(user.head.operator, Convolution) for user in task.users):
                layouts = {self._leaving.get(user.result, CHANNELS_LAST) for user in task.users}
                self._leaving[task.result] = layouts.pop() if len(layouts) == 1 else CHANNELS_LAST
        for task in tasks:
            self._serving = tuple(task.values)
            if task.loaded:
                *others, last = task.head.operator.pieces(self, task)
                self._pieces[task.result] = [*others, last._replace(values=(*last.values, *task.values))]
            else:
                self._stored[task.result] = task.head.operator.lower(self, task)
        for output in outputs:
            self._serving = (output.value,)
            self._program.outputs.append(self._leave(output))

    def program(self) -> Program:
        return reuse_buffers(self._program)

    def stored(self, value: int) -> Buffer:
        """The buffer that holds a value, in whatever layout and type it has."""
        if value not in self._stored:
            node = self.nodes[value]
            layout = node.operator.layout
            layout = self.layout(value, layout) if layout == CHANNELS_LAST else layout
            buffer = Buffer(Operand("input", node.shape, node.dtype, layout))
            self._stored[value] = self._program.inputs[value] = buffer
        return self._stored[value]

    def volume(self, value: int, layout: str | None = None, dtype: str | None = None) -> Buffer:
        """A volume in the type that it is computed in, and in `layout` if given. It is copied if need be."""
        found = self.stored(value)
        layout = self.layout(value, layout or found.operand.layout)
        key = (value, layout, dtype or computed_in(found.operand.dtype))
        if key[1:] == (found.operand.layout, found.operand.dtype):
            return found
        if key not in self._converted:
            self._converted[key] = self._copy(found, *key[1:])
        return self._converted[key]

    def is_loaded(self, value: int) -> bool:
        return value in self._pieces

    def pieces(self, value: int) -> list[Piece]:
        """Any value as the source of a convolution with a prologue."""
        if value in self._pieces:
            return self._pieces[value]
        return [Piece(Part(self.nodes[value].shape[1]), (self.volume(value, CHANNELS_LAST),))]

    def layout(self, value: int, layout: str) -> str:
        """One name for both layouts where they are the same in memory, so that they share kernels."""
        return PLANAR if self.nodes[value].shape[1] == 1 else layout

    def best_layout(self, task: Task) -> str:
        """For a kernel that can write either."""
        return self.layout(task.result, self._leaving.get(task.result, CHANNELS_LAST))

    def best_dtype(self, task: Task) -> str:
        """For a kernel that can round as it stores."""
        output = None if task.users else self._outputs[task.result]
        return (output and output.dtype) or task.head.dtype

    def vector(self, value: int | None, channels: int, dtype: str, absent: float = 0.0) -> Buffer:
        """An input with one value for each channel, or one for all. None is `absent` for each."""
        if value is None:
            return self.table(channels, dtype, lambda: np.array(absent))
        if (self.nodes[value].shape, self.nodes[value].dtype) == ((channels,), dtype):
            return self.stored(value)
        return self.table(channels, dtype, lambda vector: vector, value)

    def table(self, length: int, dtype: str, make: Callable[..., np.ndarray], *sources: int | None) -> Buffer:
        """make(*sources), broadcast to `length`. It is given float64 arrays, and None for None."""
        for source in sources:
            if source is not None:
                if not isinstance(self.nodes[source].operator, Input):
                    raise ValueError("per-channel operands must be inputs of the graph, not computed in it")
                self.stored(source)
        buffer = Buffer(Operand("table", (length,), dtype))
        self._program.tables.append(Table(buffer, make, sources))
        return buffer

    def step(
        self,
        problem: Problem,
        *reads: Buffer,
        algorithm: str = "auto",
        in_place: bool = False,
        loads: Sequence[Piece] = (),
    ) -> tuple[Buffer, ...]:
        """Adds a kernel, and returns new buffers for its outputs."""
        writes = tuple(map(Buffer, problem.outputs))
        values = (*(value for piece in loads for value in piece.values), *self._serving)
        self._program.steps.append(Step(problem, algorithm, reads, writes, values, in_place))
        return writes

    def _leave(self, output: Output) -> Buffer:
        found = self.volume(*output)
        if found in self._program.outputs or found is self._program.inputs.get(output.value):
            return self._copy(found, found.operand.layout, found.operand.dtype)
        return found

    def _copy(self, source: Buffer, layout: str, dtype: str) -> Buffer:
        x: Any = source.operand
        batch, channels = x.shape[:2]
        copy = Reorder(batch, channels, x.shape[2:], layout, layout=x.layout, dtype=x.dtype, out_dtype=dtype)
        return self.step(copy, source)[0]


def lower(nodes: Sequence[Node], outputs: Sequence[Output], basic: bool = False) -> Program:
    """The steps that compute `outputs`, each into a buffer of its own."""
    nodes = nodes if basic else without_zero_padding(without_empty_padding(nodes))
    return Lowering(nodes, outputs, fuse(nodes, {output.value for output in outputs}, basic)).program()
