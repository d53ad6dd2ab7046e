"""A pass that leaves one copy, or none, of several that only move a volume's positions.

A transformer pads, rolls and partitions its tokens in a dozen nodes, and reshapes them between all layers.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.fusion import users_of
from tvm_ops.graph.movement import Concatenation, Padding, Reshaping, RowSelection
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Input, Node, memory_order
from tvm_ops.graph.rearrangement import Rearrangement
from tvm_ops.graph.views import Restriding, Run, view_of
from tvm_ops.problem.sizes import is_open

_FEWEST_CHANNELS = 8  # with fewer, a table would be nearly as large as the volume
_MOST_ROWS = 1 << 26  # of all the tables on the way, which bounds the time and memory that a file can take
_MOST_RUNS = 8  # of one copy
_MOVING = (Rearrangement, Padding, Concatenation)


def without_needless_copies(
    nodes: Sequence[Node], outputs: Collection[int]
) -> tuple[list[Node], dict[int, int]]:
    """Also gives, for each node that has changed places, where it was."""
    if not any(isinstance(node.operator, Rearrangement) for node in nodes):
        return list(nodes), {}
    found, tables = list(nodes), _Tables(nodes)
    # From the end, so that the copies inside a chain are dead by the time that they are reached.
    live = set(outputs)
    for value in reversed(range(len(nodes))):
        if value in live:
            if isinstance(nodes[value].operator, _MOVING):
                fewer = _as_reshaping(nodes, value) or tables.as_selection(value)
                found[value] = fewer or _as_one_copy(nodes, value) or nodes[value]
            live.update(found[value].inputs)
    return found, _move_before_layers(found, outputs)


def _as_reshaping(nodes: Sequence[Node], value: int) -> Node | None:
    view = view_of(nodes, value).transposed(memory_order(CHANNELS_LAST))
    whole = Run(math.prod(nodes[view.value].shape), 1)
    if view.value == value or view.start != 0 or view.runs != (whole,):
        return None
    return nodes[value]._replace(operator=Reshaping(nodes[value].shape, view.layout), inputs=(view.value,))


def _as_one_copy(nodes: Sequence[Node], value: int) -> Node | None:
    """A copy that asks for a layout may be two, with the change of layout before it."""
    node, views = nodes[value], [view_of(nodes, value, layout) for layout in (CHANNELS_LAST, PLANAR)]
    source = min(view.value for view in views)
    if source == value or (source == node.inputs[0] and node.operator.view is None):
        return None
    kept = tuple(view for view in views if view.value == source and len(view.runs) <= _MOST_RUNS)
    return node._replace(operator=Restriding(kept), inputs=(source,)) if kept else None


class _Rows(NamedTuple):
    """A volume as positions of a source, or -1 for zeros. Each stands for `width` cells along `axis`."""

    table: np.ndarray
    axis: int
    width: int


class _Tables:
    """Finds what copies of fixed sizes do, by making them of the numbers of their source's positions."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self._spare = nodes, _MOST_ROWS
        self._sources: dict[int, int] = {}  # of each copy that has only one
        for value, node in enumerate(nodes):
            if isinstance(node.operator, _MOVING) and not any(map(is_open, _extents(node))):
                sources = {self._sources.get(each, each) for each in node.inputs}
                self._sources |= {value: sources.pop()} if len(sources) == 1 else {}

    def as_selection(self, value: int) -> Node | None:
        node, source = self._nodes[value], self._sources.get(value)
        if source is None or set(node.inputs) == {source}:
            return None
        batch, channels, *size = shape = self._nodes[source].shape
        if any(map(is_open, shape)) or channels < _FEWEST_CHANNELS:
            return None
        chain, waiting = {value}, [value]
        while waiting:
            waiting += (new := {*self._nodes[waiting.pop()].inputs} - chain - {source})
            chain |= new
        self._spare -= sum(math.prod(self._nodes[each].shape) // channels + 64 for each in (source, *chain))
        if self._spare < 0:
            return None
        positions = np.arange(math.prod(shape) // channels, dtype=np.int32).reshape(batch, 1, *size)
        rows = {source: _Rows(positions, 1, channels)}
        for each in sorted(chain):
            operator, inputs = self._nodes[each][:2]
            if not (moved := _moved(operator, *(rows[read] for read in inputs))):
                return None
            rows[each] = moved
        if rows[value].axis != 1:
            return None
        table = rows[value].table.transpose(memory_order(CHANNELS_LAST)).ravel()
        return node._replace(operator=RowSelection(node.shape, table), inputs=(source,))


def _extents(node: Node) -> list[Any]:
    operator = node.operator
    if isinstance(operator, Rearrangement):
        steps = (loop.step for nested in operator.loops for loop in nested)
        return [*node.shape, *operator.starts, *(operator.view or ()), *steps]
    return [*node.shape, *(operator.before + operator.after if isinstance(operator, Padding) else ())]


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


def _move_before_layers(nodes: list[Node], outputs: Collection[int]) -> dict[int, int]:
    """A linear layer takes its positions in any order. After the copy, it can add a residual as it stores."""
    users, places = users_of(nodes, outputs), dict[int, int]()
    for value in sorted(users):
        copy = nodes[value]
        if not isinstance(copy.operator, Reshaping | RowSelection):
            continue
        layer = nodes[place := copy.inputs[0]]
        if users[place] == [value] and place not in outputs and _commutes(nodes, layer, copy):
            shape = (copy.shape[0], nodes[layer.inputs[0]].shape[1], *copy.shape[2:])
            nodes[place] = Node(replace(copy.operator, result=shape), layer.inputs[:1], shape, layer.dtype)
            nodes[value] = layer._replace(inputs=(place, *layer.inputs[1:]), shape=copy.shape)
            places[place], places[value] = value, places.get(place, place)
    return places


def _commutes(nodes: Sequence[Node], layer: Node, copy: Node) -> bool:
    if layer.operator != Convolution() or layer.shape[1] != copy.shape[1]:
        return False
    x, weight = (nodes[each].shape for each in layer.inputs[:2])
    if weight[2:] != (1, 1, 1) or isinstance(nodes[layer.inputs[0]].operator, Input):
        return False
    if isinstance(copy.operator, Reshaping):
        return True
    adds_rows = math.prod(copy.shape) > math.prod(layer.shape) or copy.operator.rows.min() < 0
    return _FEWEST_CHANNELS <= x[1] <= layer.shape[1] and not adds_rows
