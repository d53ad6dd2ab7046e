"""A pass that leaves one copy, or none, of several that only move a volume's positions.

A transformer pads, rolls and partitions its tokens in a dozen nodes, and reshapes them between all layers.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from tvm_ops.graph.convolution import Convolution
from tvm_ops.graph.fusion import users_of
from tvm_ops.graph.movement import Reshaping, RowSelection
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Input, Node, memory_order
from tvm_ops.graph.rearrangement import Rearrangement
from tvm_ops.graph.row_tables import FEWEST_CHANNELS, MOVING, RowTables
from tvm_ops.graph.views import Restriding, Run, view_of
from tvm_ops.problem.sizes import surely

_MOST_RUNS = 8  # of one copy


def without_needless_copies(
    nodes: Sequence[Node], outputs: Collection[int]
) -> tuple[list[Node], dict[int, int]]:
    """Also gives, for each node that has changed places, where it was."""
    if not any(isinstance(node.operator, Rearrangement) for node in nodes):
        return list(nodes), {}
    found, tables = list(nodes), RowTables(nodes)
    # From the end, so that the copies inside a chain are dead by the time that they are reached.
    live = set(outputs)
    for value in reversed(range(len(nodes))):
        if value in live:
            if isinstance(nodes[value].operator, MOVING):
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
    adds_rows = not surely(math.prod(copy.shape), math.prod(layer.shape)) or copy.operator.rows.min() < 0
    return FEWEST_CHANNELS <= x[1] <= layer.shape[1] and not adds_rows
