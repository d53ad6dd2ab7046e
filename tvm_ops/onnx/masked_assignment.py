"""Rewrites `y[mask] = value` as Where.

Exporters spell it as a ScatterND at the places that NonZero lists, and no kernel's sizes can follow values.
The value may be a number, or follow cell by cell from numbers and other tensors under the same mask.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ops.onnx.nodes import OnnxNode

_ELEMENTWISE = {
    "Abs", "Add", "Cast", "Clip", "Div", "Exp", "Identity", "Log", "Max", "Min", "Mul", "Neg", "Pow",
    "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh",
}  # fmt: skip
_MOST_NODES = 64  # for one value


def with_masks_as_where(nodes: Sequence[OnnxNode], constants: dict[str, Any]) -> list[OnnxNode]:
    """The nodes that it leaves without a reader are still there."""
    producers = {name: node for node in nodes for name in node.outputs if name}
    rewritten = (
        _Assignment(node, producers, constants).nodes() if node.operator == "ScatterND" else []
        for node in nodes
    )
    return [each for node, new in zip(nodes, rewritten, strict=True) for each in new or [node]]


class _Assignment:
    def __init__(self, scatter: OnnxNode, producers: dict[str, OnnxNode], constants: dict[str, Any]) -> None:
        self._scatter, self._producers, self._constants = scatter, producers, constants
        self._added: list[OnnxNode] = []
        self._visits = itertools.count()

    def nodes(self) -> list[OnnxNode]:
        """Empty unless it is such an assignment."""
        scatter = self._scatter
        if (len(scatter.inputs), len(scatter.outputs)) != (3, 1) or scatter.attributes.get(
            "reduction", "none"
        ) != "none":
            return []
        x, indices, updates = scatter.inputs
        if len(cut := self._inputs_of(updates, "Slice")) in (3, 4):  # to as many as there are places
            updates = cut[0]
        # Only updates of one axis show that the mask has all of x's.
        flat = self._inputs_of(updates, "Reshape")
        if not (mask := self._mask_of(indices)) or len(flat) != 2 or not self._is_one_size(flat[1]):
            return []
        shape = self._add("Shape", x)
        value = self._everywhere(flat[0], mask, shape) or self._as_number(flat[0])
        chosen = self._add("Cast", self._add("Reshape", mask, shape), to=9)
        return [*self._added, OnnxNode("Where", scatter.name, (chosen, value, x), scatter.outputs, {})]

    def _everywhere(self, name: str, mask: str, shape: str) -> str | None:
        """At every cell, if the name stands for a tensor's cells under the mask, or follows from such."""
        node = self._producers.get(name)
        if not node or not node.inputs or next(self._visits) > _MOST_NODES:
            return None
        if node.operator == "Expand":
            return self._everywhere(node.inputs[0], mask, shape) or self._as_number(node.inputs[0])
        if node.operator == "GatherND" and not node.attributes.get("batch_dims"):
            is_same = self._mask_of(node.inputs[-1]) in self._sources_of(mask)
            return self._add("Reshape", node.inputs[0], shape) if is_same else None
        if node.operator not in _ELEMENTWISE or not any(
            whole := [self._everywhere(each, mask, shape) for each in node.inputs]
        ):
            return None
        inputs = (
            found or (own and self._as_number(own)) for found, own in zip(whole, node.inputs, strict=True)
        )
        return self._add(node.operator, *inputs, **node.attributes)

    def _as_number(self, name: str) -> str:
        return self._add("Reshape", name, self._add("Constant", value=np.zeros(0, np.int64)))

    def _sources_of(self, mask: str) -> list[str]:
        """It, and the mask of the leading axes that it was expanded from."""
        expanded = self._inputs_of(mask, "Expand")[:1]
        return [
            mask,
            *expanded,
            *(each for name in expanded for each in self._inputs_of(name, "Unsqueeze")[:1]),
        ]

    def _mask_of(self, indices: str) -> str | None:
        listed = self._inputs_of(indices, "Transpose")
        if not listed or self._producers[indices].attributes.get("perm", [1, 0]) != [1, 0]:
            return None
        return next(iter(self._inputs_of(listed[0], "NonZero")), None)

    def _is_one_size(self, name: str) -> bool:
        node = self._producers.get(name)
        values: Any = (
            node.attributes.values() if node and node.operator == "Constant" else [self._constants.get(name)]
        )
        return [np.shape(each) for each in values] == [(1,)]

    def _inputs_of(self, name: str, operator: str) -> tuple[str, ...]:
        node = self._producers.get(name)
        return node.inputs if node and node.operator == operator else ()

    def _add(self, operator: str, /, *inputs: str, **attributes: Any) -> str:
        name = f"{self._scatter.outputs[0]} @{len(self._added)}"
        self._added.append(OnnxNode(operator, self._scatter.name, inputs, (name,), attributes))
        return name
