"""A file's nodes as plain records, and an order in which they can run."""

import graphlib
import heapq
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tvm_ops.onnx.errors import quoted


@dataclass(frozen=True)
class OnnxNode:
    """One node. An input or output that is left out is named ""."""

    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def captured(self) -> list[str]:
        """What its branches read from around them."""
        return [
            name for each in self.attributes.values() if isinstance(each, Branch) for name in each.captured
        ]

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({quoted(self.operator)[1:-1]})"


@dataclass(frozen=True, repr=False)
class Branch:
    """One of an If's two graphs."""

    captured: list[str]
    outputs: list[str]
    constants: dict[str, Any]
    nodes: list[OnnxNode]


def in_order(nodes: list[OnnxNode], given: Collection[str], wanted: set[str]) -> list[OnnxNode]:
    """Those that `wanted` depends on, as near the file's order as can be."""
    producer: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producer or name in given:
                raise ValueError(f"{node} makes tensor {quoted(name)}, which already exists")
            producer[name] = number
    sources: dict[int, set[int]] = {}
    pending: list[tuple[str, object]] = [(name, "the graph's output") for name in sorted(wanted)]
    while pending:
        name, reader = pending.pop()
        if name not in producer and name not in given:
            raise ValueError(f"tensor {quoted(name)} is missing, and {reader} needs it")
        if name in producer and producer[name] not in sources:
            node = nodes[producer[name]]
            read = [each for each in (*node.inputs, *node.captured) if each]
            sources[producer[name]] = {producer[each] for each in read if each in producer}
            pending += [(each, node) for each in read]
    sorter, ready, ordered = graphlib.TopologicalSorter(sources), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the graph has a cycle through {nodes[error.args[1][0]]}") from None
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        ordered.append(nodes[number := heapq.heappop(ready)])
        sorter.done(number)
    return ordered
