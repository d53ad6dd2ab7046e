"""Finds what a tree of copies does to a volume, by making those copies of the numbers of its positions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tvm_ops.graph.movement import Concatenation, Padding, RowSelection
from tvm_ops.graph.network import CHANNELS_LAST, Node, Shape, memory_order
from tvm_ops.graph.rearrangement import Loop, Rearrangement
from tvm_ops.problem.sizes import Extent, exact_quotient, is_open

MOVING = (Rearrangement, Padding, Concatenation)
FEWEST_CHANNELS = 8  # with fewer, a table would be nearly as large as the volume
_MOST_ROWS = 1 << 26  # of all the tables on the way, which bounds the time and memory that a file can take
_ROWS_PER_NODE = 4096  # that take as long as a node does without any


class _Rows(NamedTuple):
    """A volume as positions of a source, or -1 for zeros. Each stands for `width` cells along `axis`."""

    table: np.ndarray
    axis: int
    width: int


class RowTables:
    """Sizes must be fixed, but for a batch whose items are all moved alike. A table is then for one item."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self._spare = nodes, _MOST_ROWS
        self._sources: dict[int, int] = {}  # of each copy that has only one
        for value, node in enumerate(nodes):
            if isinstance(node.operator, MOVING):
                sources = {self._sources.get(each, each) for each in node.inputs}
                self._sources |= {value: sources.pop()} if len(sources) == 1 else {}

    def as_selection(self, value: int) -> Node | None:
        """In the place of the last of several copies."""
        node, source = self._nodes[value], self._sources.get(value)
        if source is None or set(node.inputs) == {source} or self._spare < 0:
            return None
        whole: tuple[Extent, ...] = self._nodes[source].shape
        result = node.shape
        if any(map(is_open, (*whole[1:], *result[1:]))) or whole[1] < FEWEST_CHANNELS:
            return None
        items = whole[0] // math.gcd(*whole[0].terms.values()) if is_open(whole[0]) else 1
        if not (shape := _of_one_item(whole, items)):
            return None
        found = self._rows(value, source, shape, items)
        if not found or found.axis != 1:
            return None
        table = found.table.transpose(memory_order(CHANNELS_LAST)).ravel()
        return node._replace(operator=RowSelection(result, table, items), inputs=(source,))

    def _rows(self, value: int, source: int, shape: Shape, items: Extent) -> _Rows | None:
        (batch, channels, *size), chain, waiting = shape, {value}, [value]
        while waiting:
            waiting += (new := {*self._nodes[waiting.pop()].inputs} - chain - {source})
            chain |= new
        self._spare -= _ROWS_PER_NODE * len(chain)
        shapes: list[Any] = [shape, *(_of_one_item(self._nodes[each].shape, items) for each in chain)]
        if None in shapes:
            return None
        self._spare -= sum(map(math.prod, shapes)) // channels
        if self._spare < 0:
            return None
        positions = np.arange(batch * math.prod(size), dtype=np.int32).reshape(batch, 1, *size)
        rows = {source: _Rows(positions, 1, channels)}
        for each in sorted(chain):
            operator, inputs = self._nodes[each][:2]
            operator = _for_one_item(operator, self._nodes[inputs[0]].shape, items)
            if not (moved := operator and _moved(operator, *(rows[read] for read in inputs))):
                return None
            rows[each] = moved
        return rows[value]


def _of_one_item(shape: Shape, items: Extent) -> Shape | None:
    """None unless one axis is a fixed multiple of an open count of items, and the others are fixed."""
    found: Any = tuple(exact_quotient(size, items) if is_open(size) else size for size in shape)
    fits = sum(map(is_open, shape)) == is_open(items) and all(isinstance(size, int) for size in found)
    return found if fits else None


def _for_one_item(operator: Any, x: Shape, items: Extent) -> Any:
    """None unless the items stay whole, and outermost on their axis."""
    if isinstance(operator, Concatenation):
        return operator
    if isinstance(operator, Padding):
        ends = zip(x[::-1], operator.before[::-1], operator.after[::-1], strict=False)
        keeps = all(pair == [0, 0] or not any(map(is_open, (size, *pair))) for size, *pair in ends)
        return operator if keeps else None
    sizes, view = operator.view or x, operator.view and _of_one_item(operator.view, items)
    loops = [[loop for loop in nested if loop.count != 1] for nested in operator.loops]
    if any(map(is_open, (*operator.starts, *(loop.step for nested in loops for loop in nested)))):
        return None
    if operator.view:
        in_memory = [x[axis] for axis in memory_order(operator.layout)]
        if not view or any(
            is_open(n) for each in (in_memory, sizes) for n in [n for n in each if n != 1][1:]
        ):
            return None
    over_items = [Loop(axis, 1, size) for axis, size in enumerate(sizes) if is_open(size)]
    for nested in loops:
        if nested and nested[0] in over_items:
            over_items.clear()
            nested[0] = nested[0]._replace(count=exact_quotient(nested[0].count, items))
            others = nested[1:]
        else:
            others = nested
        if any(is_open(loop.count) or (loop.step and is_open(sizes[loop.axis])) for loop in others):
            return None
    return None if over_items else replace(operator, loops=tuple(map(tuple, loops)), view=view)


def _moved(operator: Any, first: _Rows, *others: _Rows) -> _Rows | None:
    """None if it would take a position's channels apart."""
    if isinstance(operator, Rearrangement):
        return _rearranged(operator, first)
    if isinstance(operator, Concatenation):
        if any(part.axis != first.axis for part in others):
            return None
        return first._replace(table=np.concatenate([part.table for part in (first, *others)], 1))
    ends = [(0, 0), (0, 0), *zip(operator.before, operator.after, strict=True)][-5:]
    is_zeros = operator.mode == "constant" and str(float(operator.value)) == "0.0"
    if not is_zeros or ends[first.axis] != (0, 0) or min(map(min, ends)) < 0:
        return None
    return first._replace(table=np.pad(first.table, ends, constant_values=-1))


def _rearranged(copy: Rearrangement, rows: _Rows) -> _Rows | None:
    table, axis, width = rows
    if copy.view is not None:
        order = memory_order(copy.layout or CHANNELS_LAST)
        is_innermost = all(table.shape[each] == 1 for each in order[order.index(axis) + 1 :])
        axis = max(at for at, cells in enumerate(copy.view) if cells != 1)
        if not is_innermost or copy.view[axis] % width:
            return None
        shape = [cells // width if at == axis else cells for at, cells in enumerate(copy.view)]
        table = table.transpose(order).reshape(shape)
    loops = [(at, loop) for at, nested in enumerate(copy.loops) for loop in nested if loop.count != 1]
    along = [place for place, (_, loop) in enumerate(loops) if loop.axis == axis and loop.step]
    starts = [*copy.starts, *[0] * table.ndim][: table.ndim]
    if len(along) != 1:
        return None
    (place,), (result_axis, run) = along, loops[along[0]]
    is_innermost = all(at != result_axis for at, _ in loops[place + 1 :])
    if not is_innermost or run.step != 1 or run.count % width or starts[axis] % width:
        return None
    starts[axis] //= width
    counts = [loop.count // (width if at == place else 1) for at, (_, loop) in enumerate(loops)]
    strides = [loop.step * table.strides[loop.axis] for _, loop in loops]
    picked = as_strided(table[tuple(slice(first, None) for first in starts)], counts, strides)
    shape = [cells // (width if at == result_axis else 1) for at, cells in enumerate(copy.shape(()))]
    return _Rows(picked.reshape(shape), result_axis, width)
