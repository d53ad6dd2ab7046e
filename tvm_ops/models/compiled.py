"""A model whose kernels come from the cache, or are compiled when a size first needs them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm_ops.dispatch.executable import Executable, SizedProgram
from tvm_ops.dispatch.memo import Memo
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.models.model import Model, Row, Shapes, Sized
from tvm_ops.runtime.arrays import address_of
from tvm_ops.runtime.executor import Kept
from tvm_ops.runtime.program import RefusedError

_MOST_SIZES = 16


class CompiledModel(Model):
    def __init__(self, source: OpenProgram) -> None:
        super().__init__(source.inputs, source.outputs)
        self._source, self._constants = source, _Constants(source)
        self._executables, self._sizes = Memo[int, Executable](), Memo[tuple[Shapes, int], Sized](_MOST_SIZES)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process packs the weights and maps a workspace of its own."""
        return CompiledModel, (self._source,)

    def _sized(self, shapes: Shapes, threads: int) -> Sized:
        if found := self._sizes.get((shapes, threads)):
            return found
        source = self._source
        executable = self._executables.get(threads) or self._executables.put(
            threads, Executable(source.program, threads, source.requirements)
        )
        try:
            program = executable.at([size for shape in shapes for size in shape])
        except RefusedError as error:
            raise source.refusal(shapes, error) from None
        return self._sizes.put((shapes, threads), _Sized(source, self._constants, program))


class _Constants:
    """What all calls of a model share."""

    def __init__(self, source: OpenProgram) -> None:
        self._tables, arrays, inputs = source.tables(), source.constants, source.program.inputs
        self._addresses = [address_of(arrays[value]) if value in arrays else 0 for value in inputs]
        self._addresses += map(address_of, self._tables)
        self._places = {value: place for place, value in enumerate(inputs) if value not in arrays}
        self.kept = [
            Kept(may_change=False) if value in arrays else None for value in source.program.weights()
        ]

    def with_inputs(self, inputs: list[int]) -> list[int]:
        addresses = self._addresses.copy()
        for value, place in self._places.items():
            addresses[place] = inputs[value]
        return addresses


class _Sized(Sized):
    def __init__(self, source: OpenProgram, constants: _Constants, program: SizedProgram) -> None:
        self._labels, self._constants, self._program = source.labels, constants, program
        self.output_shapes = [tuple(map(program.value, shape)) for shape in source.output_shapes]
        self.workspace_bytes = program.workspace_bytes

    def run(self, inputs: list[int], outputs: list[int], workspace: int) -> Callable[[], Iterable[Row]]:
        constants = self._constants
        seconds = self._program.run(constants.with_inputs(inputs), outputs, workspace, constants.kept)
        return functools.partial(self._rows, seconds)

    def _rows(self, seconds: Sequence[float]) -> Iterator[Row]:
        steps = zip(self._labels, self._program.problems, self._program.algorithms, seconds, strict=True)
        for label, problem, algorithm, each in steps:
            yield Row(*label, problem.outputs[0].shape, algorithm, each * 1e3)
