"""From nodes to steps. Here layouts are chosen, and like fusion they do not depend on sizes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Fusion, Input, Node, Shape, computed_in
from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.fusion import Part
from tvm_ops.runtime.program import Buffer, Program, Step, Table


class Output(NamedTuple):
    value: int
    layout: str | None = PLANAR  # None is whichever needs no copy
    dtype: str | None = None  # None is the type that it is computed in


class Source(NamedTuple):
    """Some channels of a value that is never stored: a convolution computes them from these buffers."""

    part: Part
    buffers: tuple[Buffer, ...]  # the array, and any gamma, beta, mean and variance
    values: tuple[int, ...] = ()  # the nodes that it stands for


class Operator(ABC):
    """A frozen dataclass of options that hold for any batch and spatial sizes."""

    changes_layout: ClassVar[bool] = False  # whether its kernel reads one and writes another at no cost
    takes_any_type: ClassVar[bool] = False  # or else only floats

    def shape(self, *inputs: Any, **_: Any) -> Shape:
        """The result's, which is the first input's by default. Raises ValueError for inputs that do not fit.

        Batch and spatial sizes may be open. They meet only + - * and //, and tests that lead to that error.
        """
        return inputs[0]

    @abstractmethod
    def lower(self, into: "Lowering", fusion: Fusion) -> Buffer:
        """Adds the steps of a fusion that this operator heads, and returns the buffer of its result."""


class Unary(Operator):
    """One kernel, which reads one volume in the layout that it has."""

    in_place: ClassVar[bool] = False

    @abstractmethod
    def problem(self, x: Any) -> Problem:
        """From anything with the volume's shape, dtype and layout."""

    def lower(self, into: "Lowering", fusion: Fusion) -> Buffer:
        x = into.volume(fusion.head.inputs[0])
        return into.step(self.problem(x.operand), x, in_place=self.in_place)[0]


def channelwise_fields(x: Any) -> dict[str, Any]:
    """Those of a Channelwise problem that reads the operand x, and keeps its type."""
    sizes = {"batch": x.shape[0], "channels": x.shape[1], "size": x.shape[2:]}
    return sizes | {"layout": x.layout, "dtype": x.dtype, "out_dtype": x.dtype}


class Lowering:
    """What an operator's `lower` builds its steps with."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Output], fusions: Sequence[Fusion]) -> None:
        self.nodes = nodes
        self.program = Program({}, [], [], [])
        self._stored: dict[int, Buffer] = {}
        self._sources: dict[int, list[Source]] = {}
        self.moments: dict[int, tuple[int, Buffer, Buffer]] = {}  # by value: groups, mean and variance
        self._converted: dict[tuple[int, str, str], Buffer] = {}
        self._viewed: dict[Buffer, Buffer] = {}  # whose memory each view is
        self._serving: tuple[int, ...] = ()
        self._outputs = {output.value: output for output in outputs}
        # Only a convolution changes layout for free, so the last one writes the layout that leaves.
        self._leaving: dict[int, str] = {}
        for fusion in reversed(fusions):
            if fusion.result in self._outputs:
                self._leaving[fusion.result] = self._outputs[fusion.result].layout or CHANNELS_LAST
            elif not any(user.head.operator.changes_layout for user in fusion.users):
                layouts = {self._leaving.get(user.result, CHANNELS_LAST) for user in fusion.users}
                self._leaving[fusion.result] = layouts.pop() if len(layouts) == 1 else CHANNELS_LAST
        for fusion in fusions:
            self._serving = tuple(fusion.values)
            if fusion.in_prologue:
                *others, last = fusion.head.operator.sources(self, fusion)
                self._sources[fusion.result] = [*others, last._replace(values=(*last.values, *fusion.values))]
            else:
                self._stored[fusion.result] = fusion.head.operator.lower(self, fusion)
        for output in outputs:
            self._serving = (output.value,)
            self.program.outputs.append(self._leave(output))

    def stored(self, value: int) -> Buffer:
        """The buffer that holds a value, in whatever layout and type it has."""
        if value not in self._stored:
            node = self.nodes[value]
            layout = node.operator.layout
            layout = self.layout(value, layout) if layout == CHANNELS_LAST else layout
            buffer = Buffer(Operand("input", node.shape, node.dtype, layout))
            self._stored[value] = self.program.inputs[value] = buffer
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

    def is_in_prologue(self, value: int) -> bool:
        return value in self._sources

    def sources(self, value: int) -> list[Source]:
        """Any value as the source of a convolution with a prologue."""
        if value in self._sources:
            return self._sources[value]
        return [Source(Part(self.nodes[value].shape[1]), (self.volume(value, CHANNELS_LAST),))]

    def layout(self, value: int, layout: str) -> str:
        """One name for both layouts where they are the same in memory, so that they share kernels."""
        return PLANAR if self.nodes[value].shape[1] == 1 else layout

    def best_layout(self, fusion: Fusion) -> str:
        """For a kernel that can write either."""
        return self.layout(fusion.result, self._leaving.get(fusion.result, CHANNELS_LAST))

    def best_dtype(self, fusion: Fusion) -> str:
        """For a kernel that can round as it stores."""
        output = None if fusion.users else self._outputs[fusion.result]
        return (output and output.dtype) or fusion.head.dtype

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
        self.program.tables.append(Table(buffer, make, sources))
        return buffer

    def step(
        self,
        problem: Problem,
        *reads: Buffer,
        algorithm: str = "auto",
        in_place: bool = False,
        loads: Sequence[Source] = (),
    ) -> tuple[Buffer, ...]:
        """Adds a kernel, and returns new buffers for its outputs."""
        reads = tuple([self._viewed.get(each, each) for each in reads])
        writes = tuple(map(Buffer, problem.outputs))
        values = (*(value for each in loads for value in each.values), *self._serving)
        self.program.steps.append(Step(problem, algorithm, reads, writes, values, in_place))
        return writes

    def as_result(self, written: Buffer, fusion: Fusion, layout: str) -> Buffer:
        """The same memory as the fusion's volume, after a kernel that sees it in another shape."""
        written.operand = replace(written.operand, shape=fusion.head.shape, layout=layout)
        return written

    def viewed(self, buffer: Buffer, shape: Shape, layout: str) -> Buffer:
        """The same memory as another volume. Steps that are given the view read the buffer itself."""
        view = Buffer(replace(buffer.operand, shape=shape, layout=layout))
        self._viewed[view] = self._viewed.get(buffer, buffer)
        return view

    def _leave(self, output: Output) -> Buffer:
        found = self.volume(*output)
        memory = self._viewed.get(found, found)
        if memory in self.program.outputs or memory in self.program.inputs.values():
            return self._copy(found, found.operand.layout, found.operand.dtype)
        return memory

    def _copy(self, source: Buffer, layout: str, dtype: str) -> Buffer:
        fields: Any = channelwise_fields(source.operand) | {"out_dtype": dtype}
        return self.step(Reorder(out_layout=layout, **fields), source)[0]
