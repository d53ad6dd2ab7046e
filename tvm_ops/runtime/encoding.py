"""A program as the block of memory that executor.h describes."""

import functools
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tvm_ops.problem.base import ITEM_BYTES, Operand
from tvm_ops.problem.sizes import Atom, Extent, is_open
from tvm_ops.runtime.memory import ALIGNMENT
from tvm_ops.runtime.program import Buffer, Program, Requirement, weight_place

# Less takes a few microseconds, as waking threads does.
PARALLEL_FROM_WORK = 200_000

_MOST_OPERANDS = 40
_HEADER_BYTES = 3 * ALIGNMENT
_LARGEST = 2**63 - 1
_ARGUMENT, _CONSTANT, _SUM, _PRODUCT, _QUOTIENT, _SMALLER = range(6)
_INPUT, _OUTPUT, _STORED, _WORKING = range(4)

_Row = tuple[int, ...]


class EncodedProgram:
    """`bytes()` gives the block. A key of `program.inputs` is a place among the executor's inputs, and the
    `stored` arrays go into the block. `shapes` and `texts` are only for the program's owner to read."""

    def __init__(
        self,
        program: Program,
        requirements: Iterable[Requirement] = (),
        stored: Mapping[Buffer, np.ndarray] = {},
        shapes: Iterable[Sequence[Extent]] = (),
        texts: Iterable[str] = (),
    ) -> None:
        self._data = bytearray(_HEADER_BYTES)  # what tables refer to. They follow it, since they may grow
        self._offsets: dict[bytes, int] = {}
        self._formulas: dict[_Row, int] = {}
        self._numbers: dict[Extent, int] = {}
        self.reserved: dict[_Row, _Row] = {}
        self.variants: list[_Row] = []

        lives = program.lifetimes()
        homes = {buffer: (_INPUT, at) for at, buffer in program.inputs.items()}
        homes |= {buffer: (_OUTPUT, at) for at, buffer in enumerate(program.outputs)}
        for buffer in filter(stored.__contains__, lives):
            homes[buffer] = (_STORED, self._store(stored[buffer].tobytes(), ALIGNMENT))
        self._buffers = [
            (*homes.get(buffer, (_WORKING, 0)), self._bytes_of(buffer.operand), *life)
            for buffer, life in lives.items()
        ]
        places = {buffer: place for place, buffer in enumerate(lives)}
        self._steps = []
        for step in program.steps:
            operands, weight = (
                [places[each] for each in (*step.reads, *step.writes)],
                weight_place(step.problem),
            )
            assert len(operands) < _MOST_OPERANDS
            extents = self._list_of(step.problem.extents)
            self._steps.append((*extents, *self._list(operands), -1 if weight is None else weight))
        self._requirements = [
            (self._number(left), self._number(right), equal, self._text(failure))
            for left, right, equal, failure in requirements
        ]
        self._shapes = list(map(self._list_of, shapes))
        self._texts = [(self._text(text),) for text in texts]

    def add_variant(
        self, step: int, kernel: int, conditions: Iterable[Extent], machine: int = 0, exact: bool = False
    ) -> None:
        """The step tries its variants in the order that they were added."""
        tested = dict.fromkeys(each for each in conditions if is_open(each) or each < 0)
        self.variants.append((step, kernel, machine, exact, *self._list_of(tested)))

    def reserve(self, extents: Iterable[tuple[int, ...]]) -> None:
        """From now on, only an exact variant serves a step with any of these."""
        self.reserved |= {each: self._list(each) for each in extents if each not in self.reserved}

    def __bytes__(self) -> bytes:
        tables = (
            self._formulas, self._requirements, self._buffers, self._steps, self.variants,
            self.reserved.values(), self._shapes, self._texts,
        )  # fmt: skip
        header, words = array("q"), array("q")
        for table in tables:
            header.extend((len(self._data) + words.itemsize * len(words), len(table)))
            words.extend(itertools.chain.from_iterable(table))
        header.append(PARALLEL_FROM_WORK)
        return b"".join([header.tobytes().ljust(_HEADER_BYTES, b"\0"), self._data[_HEADER_BYTES:], words])

    def _store(self, content: bytes, alignment: int = 8) -> int:
        """Its offset. Those of the largest alignment come first."""
        if content not in self._offsets:
            offset = len(self._data)
            self._data += content + bytes(-len(content) % alignment)
            self._offsets[content] = offset
        return self._offsets[content]

    def _text(self, text: str) -> int:
        return self._store(text.encode(errors="backslashreplace") + b"\0")

    def _list(self, values: Sequence[int]) -> _Row:
        return self._store(array("q", values).tobytes()), len(values)

    def _list_of(self, extents: Iterable[Extent]) -> _Row:
        return self._list(list(map(self._number, extents)))

    def _formula(self, kind: int, first: int, second: int = 0) -> int:
        return self._formulas.setdefault((kind, first, second), len(self._formulas))

    def _product(self, factors: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self._formula, _PRODUCT), factors)

    def _bytes_of(self, operand: Operand) -> int:
        """Axis by axis, since `nbytes` would multiply polynomials out."""
        return self._product(map(self._number, (*operand.memory_shape, ITEM_BYTES[operand.dtype])))

    def _number(self, extent: Extent) -> int:
        """Its place in the list of formulas, in which nothing is worked out twice."""
        if not is_open(extent):
            if abs(extent) > _LARGEST:
                raise ValueError("the model's sizes need more than 64 bits")
            return self._formula(_CONSTANT, int(extent))
        if (found := self._numbers.get(extent)) is None:
            terms = []
            for atoms, factor in sorted(extent.terms.items()):
                factors = [
                    *map(self._atom, atoms),
                    *([self._number(factor)] if factor != 1 or not atoms else []),
                ]
                terms.append(self._product(factors))
            found = self._numbers[extent] = functools.reduce(functools.partial(self._formula, _SUM), terms)
        return found

    def _atom(self, atom: Atom) -> int:
        if atom.operator == "argument":
            return self._formula(_ARGUMENT, atom.operands[0])
        if atom.operator == "assumed":
            return self._number(atom.operands[0])
        kind = {"quotient": _QUOTIENT, "smaller": _SMALLER}[atom.operator]
        return self._formula(kind, *map(self._number, atom.operands))
