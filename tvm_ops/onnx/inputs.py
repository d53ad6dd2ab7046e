"""A model's inputs, with what their first readers say of their channels."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tvm_ops.graph.network import memory_order
from tvm_ops.graph.open_program import Label, stored_as
from tvm_ops.onnx.building import Builder
from tvm_ops.onnx.document import ValueInfo
from tvm_ops.onnx.errors import Unsupported, quoted
from tvm_ops.onnx.nodes import OnnxNode
from tvm_ops.onnx.values import Tensor
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, argument, is_open

Readers = Mapping[str, list[OnnxNode]]  # by the name that they read
_TYPICAL_BATCH, _TYPICAL_EDGE = 1, 96
_PREPARING = ("Add", "Cast", "Clip", "Div", "Identity", "Mul", "Pad", "Sub")  # a scan for its first layer
_NAMELESS = ("", "?", "None")


def added_input(builder: Builder, declared: ValueInfo, readers: Readers, constants: dict[str, Any]) -> Tensor:
    name, sizes, shape = quoted(declared.name), declared.shape, list[Extent]()
    if sizes is None:
        raise Unsupported(f"input {name} must declare its number of axes")
    for axis, size in enumerate(sizes):
        slot, typical = len(builder.axis_names), _TYPICAL_EDGE if axis else _TYPICAL_BATCH
        shape.append(size if isinstance(size, int) else argument(slot, typical, 1, MAX_EXTENT))
        builder.axis_names.append(size if isinstance(size, str) and size not in _NAMELESS else slot)
    first = list(_first_readers(declared.name, readers))
    if len(shape) > 2 and is_open(shape[1]):
        shape[1] = _channels_of_first_weight(first, constants) or shape[1]
    try:
        builder.place = f"at input {name}"
        volume, layout = builder.in_c_order(tuple(shape), len(shape) > 2 and _has_channels_last(first, shape))
        builder.check_volume(volume)
    except ValueError as error:
        raise ValueError(f"input {name} cannot have shape {sizes!s:.200}: {error}") from None
    value = builder.graph.input(volume, stored_as(declared.dtype), layout)
    builder.labels[value] = Label(declared.name, "input")
    return Tensor(value, tuple(shape), memory_order(layout))


def _first_readers(name: str, readers: Readers) -> Iterator[list[OnnxNode]]:
    """Of the input, and of each step that prepares it."""
    while found := readers.get(name):
        yield found
        name = next(filter(None, found[0].outputs)) if found[0].operator in _PREPARING else ""
        if not name:
            return


def _channels_of_first_weight(first: list[list[OnnxNode]], constants: dict[str, Any]) -> int | None:
    """For an input whose every axis is declared open."""
    for nodes in first:
        for node in (each for each in nodes if each.operator == "Conv" and len(each.inputs) > 1):
            weight, groups = constants.get(node.inputs[1]), node.attributes.get("group", 1)
            if isinstance(weight, np.ndarray) and isinstance(groups, int):
                return weight.shape[1] * groups if weight.ndim > 2 else None
        if nodes[0].operator == "Pad":  # which may add channels
            break
    return None


def _has_channels_last(first: list[list[OnnxNode]], shape: list[Extent]) -> bool:
    """A wrong guess costs a copy."""
    if is_open(shape[1]) or is_open(shape[-1]):
        return is_open(shape[1]) and not is_open(shape[-1])
    operator = first[-1][0].operator if first else ""
    # A converter transposes one channel by a Reshape.
    return operator == "Transpose" or (operator == "Reshape" and shape[-1] == 1)
