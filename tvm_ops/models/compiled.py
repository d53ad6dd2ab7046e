"""A model whose kernels come from the cache, or are compiled when a size first needs them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm_ops.dispatch.executable import Executable, SizedProgram
from tvm_ops.dispatch.memo import Memo
from tvm_ops.graph.open_program import Label, OpenProgram
from tvm_ops.models.model import Model, Row, Run, Shapes
from tvm_ops.runtime.arrays import address_of
from tvm_ops.runtime.executor import Kept
from tvm_ops.runtime.program import RefusedError

_MOST_SIZES = 16


class CompiledModel(Model):
    def __init__(self, source: OpenProgram) -> None:
        super().__init__(source.inputs, source.outputs)
        self._source, self._tables, arrays = source, source.tables(), source.constants
        self._addresses = [
            address_of(arrays[each]) if each in arrays else 0 for each in source.program.inputs
        ]
        self._addresses += map(address_of, self._tables)
        self._places = {value: at for at, value in enumerate(source.program.inputs) if value not in arrays}
        self._kept = [Kept(may_change=False) if each in arrays else None for each in source.program.weights()]
        self._executables = Memo[int, Executable]()
        self._programs = Memo[tuple[Shapes, int], SizedProgram](_MOST_SIZES)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process packs the weights and maps a workspace of its own."""
        return CompiledModel, (self._source,)

    def _sized(self, shapes: Shapes, threads: int) -> tuple[Sequence[tuple[int, ...]], int, Run]:
        key = (shapes, threads)
        program = self._programs.get(key) or self._programs.put(key, self._program(*key))
        output_shapes = [tuple(map(program.value, shape)) for shape in self._source.output_shapes]

        def run(inputs: list[int], outputs: list[int], workspace: int) -> Callable[[], Iterable[Row]]:
            addresses = self._addresses.copy()
            for value, place in self._places.items():
                addresses[place] = inputs[value]
            seconds = program.run(addresses, outputs, workspace, self._kept)
            return functools.partial(_rows, self._source.labels, program, seconds)

        return output_shapes, program.workspace_bytes, run

    def _program(self, shapes: Shapes, threads: int) -> SizedProgram:
        source = self._source
        executable = self._executables.get(threads) or self._executables.put(
            threads, Executable(source.program, threads, source.requirements)
        )
        try:
            return executable.at([size for shape in shapes for size in shape])
        except RefusedError as error:
            raise source.refusal(shapes, error) from None


def _rows(labels: Sequence[Label], program: SizedProgram, seconds: Sequence[float]) -> Iterator[Row]:
    for label, problem, algorithm, each in zip(
        labels, program.problems, program.algorithms, seconds, strict=True
    ):
        yield Row(*label, problem.outputs[0].shape, algorithm, each * 1e3)
