"""Puts the nodes of a model's local functions in the place of their calls."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tvm_ops.onnx.nodes import Branch, OnnxNode

# A few functions that each call the next twice would make any number of nodes.
_MOST_NESTED, _MOST_NAMES = 32, 400_000


class Reference(NamedTuple):
    """In a function, an attribute whose value is that of one of the call's."""

    name: str


class Function(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    defaults: dict[str, Any]  # of its attributes
    nodes: list[OnnxNode]


class Inliner:
    def __init__(self, functions: Mapping[str, Function]) -> None:
        """`functions` go by the operator that calls them."""
        self._functions, self._numbers = functions, itertools.count()
        self._spare_names = _MOST_NAMES

    def inlined(self, nodes: Sequence[OnnxNode], depth: int = 0) -> list[OnnxNode]:
        found: list[OnnxNode] = []
        for node in nodes:
            if depth > _MOST_NESTED:
                raise ValueError(
                    f"{node} is in a function that calls itself, or is nested over {_MOST_NESTED} deep"
                )
            if node.operator in self._functions:
                found += self.inlined(list(self._body(node)), depth + 1)
            else:
                attributes = {
                    name: replace(each, nodes=self.inlined(each.nodes, depth + 1))
                    if isinstance(each, Branch)
                    else each
                    for name, each in node.attributes.items()
                }
                found.append(replace(node, attributes=attributes))
        return found

    def _body(self, call: OnnxNode) -> Iterator[OnnxNode]:
        function = self._functions[call.operator]
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise ValueError(f"{call} has more inputs or outputs than its function")
        self._spend(1 + len(function.inputs) + len(function.defaults) + len(call.outputs))
        names = {"": ""} | dict(itertools.zip_longest(function.inputs, call.inputs, fillvalue=""))
        given = function.defaults | call.attributes

        def renamed(name: str) -> str:
            self._spend(1)
            return names.setdefault(name, f"{name:.60} #{next(self._numbers)}")

        yield from (self._instance(node, call, renamed, given) for node in function.nodes)
        for own, outer in zip(function.outputs, call.outputs, strict=False):
            yield OnnxNode("Identity", call.name, (renamed(own),), (outer,), {})

    def _instance(
        self, node: OnnxNode, call: OnnxNode, renamed: Callable[[str], str], given: dict[str, Any]
    ) -> OnnxNode:
        self._spend(1 + len(node.attributes))
        attributes = {}
        for name, value in node.attributes.items():
            if isinstance(value, Branch):
                attributes[name] = Branch(
                    list(map(renamed, value.captured)),
                    list(map(renamed, value.outputs)),
                    {renamed(own): array for own, array in value.constants.items()},
                    [self._instance(each, call, renamed, given) for each in value.nodes],
                )
            elif not isinstance(value, Reference):
                attributes[name] = value
            elif value.name in given:
                attributes[name] = given[value.name]
        inputs, outputs = (tuple(map(renamed, each)) for each in (node.inputs, node.outputs))
        return OnnxNode(node.operator, f"{call.name:.120}/{node.name:.60}", inputs, outputs, attributes)

    def _spend(self, names: int) -> None:
        self._spare_names -= names
        if self._spare_names < 0:
            raise ValueError(f"its functions would make a graph of over {_MOST_NAMES:,} nodes and names")
