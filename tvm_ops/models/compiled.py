"""A model whose kernels come from the cache, or are compiled when a size first needs them."""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm_ops.dispatch.solver import prepared_calls
from tvm_ops.graph.open_program import OpenProgram
from tvm_ops.graph.running import Runner
from tvm_ops.models.model import Model, Row, Shapes, Sized
from tvm_ops.models.packing import is_worth_keeping
from tvm_ops.runtime.arrays import address_of

_MOST_SIZES = 16


class CompiledModel(Model):
    def __init__(self, source: OpenProgram) -> None:
        super().__init__(source.inputs, source.outputs)
        self._source, self._tables = source, source.tables()
        self._packed: dict[int, dict[Any, Any]] = collections.defaultdict(dict)  # by weight, its last form

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process packs the weights and maps a workspace of its own."""
        return CompiledModel, (self._source,)

    def _sized(self, shapes: Shapes, threads: int) -> Sized:
        # They lie where a change of records or bundles drops them.
        known = prepared_calls.setdefault(CompiledModel, weakref.WeakKeyDictionary()).setdefault(self, {})
        if not (sized := known.get((shapes, threads))):
            sized = known[shapes, threads] = _Sized(self._source, self._tables, self._packed, shapes, threads)
            for key in list(known)[:-_MOST_SIZES]:
                known.pop(key, None)
        return sized


class _Sized(Sized):
    def __init__(self, source: OpenProgram, tables: Any, packed: Any, shapes: Shapes, threads: int) -> None:
        program, self.output_shapes = source.at(shapes)
        self._source, self._tables, self._runner = source, tables, Runner(program, threads)
        self._packed = {
            value: packed[value]
            for step, value in self._runner.weights.items()
            if value in source.constants
            and is_worth_keeping(self._runner.solvers[step].packed_bytes, source.constants[value].nbytes)
        }
        self._constants = {value: address_of(array) for value, array in source.constants.items()}
        self.workspace_bytes = self._runner.workspace_bytes

    def run(self, inputs: list[int], outputs: list[int], workspace: int) -> Callable[[], Iterable[Row]]:
        addresses = self._constants | dict(enumerate(inputs))
        seconds = self._runner.run(addresses, self._tables, outputs, workspace, self._packed)
        for forms in self._packed.values():
            for older in list(forms)[:-1]:
                forms.pop(older, None)
        return functools.partial(self._rows, seconds)

    def _rows(self, seconds: Sequence[float]) -> Iterator[Row]:
        for label, solver, each in zip(self._source.labels, self._runner.solvers, seconds, strict=True):
            yield Row(*label, solver.problem.outputs[0].shape, solver.choice.plan.algorithm, each * 1e3)
