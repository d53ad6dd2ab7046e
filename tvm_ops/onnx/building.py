"""The graph that a model's nodes are added to, with its constants and what it requires of sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Graph, Node, Operator
from tvm_ops.graph.open_program import Label, Requirement
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.values import (
    CHANNELS,
    CHANNELS_LAST_ORDER,
    PLANAR_ORDER,
    Extents,
    Frame,
    Tensor,
    Value,
    channels_at,
    constant,
    long_axes,
    volume_shape,
)
from tvm_ops.problem.arguments import MAX_ELEMENTS
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, is_open, surely

FLOATS = ("float32", "float16")
LAYOUTS = {PLANAR: PLANAR_ORDER, CHANNELS_LAST: CHANNELS_LAST_ORDER}
# Sizes are polynomials, so a chain of nodes could double their length with each.
_MOST_TERMS, _MOST_CHARACTERS = 64, 100_000
_MOST_CHANNELS = 2**24  # a vector of them is made at load


class Builder:
    def __init__(self, opset: int, spare_bytes: int) -> None:
        """`spare_bytes` bounds the constants that are made from the file's own."""
        self.opset, self.graph = opset, Graph()
        self.constants: dict[int, np.ndarray] = {}
        self.requirements: dict[tuple[Extent, Extent, bool], Requirement] = {}
        self.labels: dict[int, Label] = {}
        self.label, self.place = Label("", ""), ""  # of the node that is being read
        self.results = 1  # how many outputs that node has
        self.shared: set[int] = set()  # values that several nodes read, or that leave
        self._widened: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._spare_bytes = spare_bytes

    def require(self, left: Extent, right: Extent, failure: str, equal: bool = False) -> None:
        """That left <= right, or that they are equal: now if that can be told, else in each call."""
        if left == right or (left, right, equal) in self.requirements:
            return
        check_simple(left, right)
        if surely(right + 1, left) or (equal and surely(left + 1, right)):
            raise ValueError(f"{failure} ({_shown(left)} against {_shown(right)})")
        if equal or not surely(left, right):
            self.requirements[left, right, equal] = Requirement(
                left, right, equal, f"{self.place}, {failure}"
            )

    def is_positive(self, extent: Extent) -> bool:
        return (1, extent, False) in self.requirements or surely(1, extent)

    def agreed(self, sizes: Sequence[Extent], axis: int) -> Extent:
        """The simplest of the sizes that the inputs of a node have on one axis, which must be equal."""
        for size in sizes:
            self.require(sizes[0], size, f"the inputs differ on axis {axis}", equal=True)
        return min(sizes, key=lambda extent: is_open(extent) and len(str(extent)))

    def spend(self, nbytes: int) -> None:
        self._spare_bytes -= nbytes
        if self._spare_bytes < 0:
            raise ValueError(
                f"it would make a constant of {nbytes:,} bytes, too large for a file of this size"
            )

    def add(self, operator: Operator, *inputs: int | None, shapes: list[Extents] | None = None) -> int:
        """`shapes` stand in for those of the inputs, which are required to equal them."""
        nodes = self.graph.nodes
        given: Any = shapes or [None if each is None else nodes[each].shape for each in inputs]
        shape = operator.shape(*given)
        self.check_volume(shape)
        nodes.append(Node(operator, inputs, shape, "float32"))
        self.labels[len(nodes) - 1] = self.label
        return len(nodes) - 1

    def check_volume(self, shape: Extents) -> None:
        if is_open(shape[CHANNELS]):
            raise Unsupported("a number of channels that depends on the size of an input")
        for extent in shape:
            self.require(1, extent, "an axis would be empty")
            self.require(extent, MAX_EXTENT, "an axis would be too long")
        self.require(shape[CHANNELS], _MOST_CHANNELS, "there would be too many channels")
        self.require(math.prod(shape), MAX_ELEMENTS, "there would be too many elements")

    def shape_of(self, value: int) -> Extents:
        return self.graph.nodes[value].shape

    def maker(self, value: Value | int, kind: Any) -> Node | None:
        """The node behind a value, if it is of that kind and nothing else reads it, so it may be redone."""
        number = value.value if isinstance(value, Tensor) else value
        if not isinstance(number, int) or number in self.shared:
            return None
        return self.graph.nodes[number] if isinstance(self.graph.nodes[number].operator, kind) else None

    def widened(self, half: np.ndarray) -> np.ndarray:
        """A float16 constant in float32. As a weight it is still stored in 16 bits."""
        wide = half.astype(np.float32)
        self._widened[id(wide)] = (wide, half)
        return wide

    def stored(self, array: np.ndarray, shape: Extents, layout: str = "") -> int:
        """A constant as an input of the graph."""
        if array.dtype.kind != "f" or array.dtype == np.float64:
            raise Unsupported(f"arithmetic in {array.dtype} on the values of an input")
        if not array.size:
            raise ValueError(f"a constant of shape {array.shape} is empty")
        if len(layout) == 5 and "O" in layout:
            array = self._widened.get(id(array), (array, array))[1]
        value = self.graph.input(shape, array.dtype.name, layout)
        self.constants[value] = np.require(array, requirements=["C", "A"])
        return value

    def vector(self, value: Value | None, role: str) -> int | None:
        if value is None:
            return None
        array = constant(value, role)
        return self.stored(array.astype(np.float32) if array.dtype.kind == "f" else array, array.shape)

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Tensor):
            return value
        frame = self.frame(value)
        return Tensor.framed(self.volume(value, frame), value.shape, frame)

    def own_frame(self, tensor: Tensor) -> Frame | None:
        """None if it has been reshaped so that its axes are not the volume's."""
        volume = self.shape_of(tensor.value)
        long = long_axes(tensor.order, volume)
        if tensor.ndim > 5 or [volume[axis] for axis in long] != [each for each in tensor.shape if each != 1]:
            return None
        unit = [axis for axis in tensor.order if axis not in long]
        return tuple((unit if extent == 1 else long).pop(0) for extent in tensor.shape)

    def frame(self, value: Value, shape: Extents | None = None) -> Frame:
        """One that needs no copy, if there is one that also suits a result of that `shape`."""
        shape = value.shape if shape is None else shape
        own = self.own_frame(value) if isinstance(value, Tensor) else None
        frames = [
            channels_at(axis, len(shape)) for axis in (min(1, len(shape) - 1), *range(len(shape))[::-1])
        ]
        for frame in (own, *frames, (0, 2, 3, 4)[: len(shape)]):
            suits = frame is not None and len(frame) == len(shape)
            if suits and not is_open(volume_shape(shape, frame)[CHANNELS]):  # type: ignore[arg-type]
                return frame  # type: ignore[return-value]
        raise Unsupported("a tensor of five axes that are all open")

    def volume(self, value: Value, frame: Frame) -> int:
        """The value in the graph that has those axes of this one. It is copied if need be."""
        shape = volume_shape(value.shape, frame)
        if not isinstance(value, Tensor):
            array = constant(value, "a tensor").reshape(*value.shape, *[1] * (5 - value.ndim))
            order = Tensor.framed(0, (), frame).order
            return self.stored(array.transpose(np.argsort(order)), shape, PLANAR)
        if self.shape_of(value.value) == shape and long_axes(value.order, shape) == long_axes(frame, shape):
            return value.value
        raise Unsupported("moving data between axes")

    def dense(self, tensor: Tensor) -> tuple[int, str]:
        """A value in the graph, and the layout in which it is this tensor in C order."""
        shape = self.shape_of(tensor.value)
        for layout, order in LAYOUTS.items():
            if long_axes(order, shape) == long_axes(tensor.order, shape):
                return tensor.value, layout
        raise Unsupported("moving data between axes")


def check_simple(*extents: Extent) -> None:
    for extent in filter(is_open, extents):
        if len(extent.terms) > _MOST_TERMS or len(str(extent)) > _MOST_CHARACTERS:
            raise Unsupported("so intricate a dependence on open sizes")


def _shown(extent: Extent) -> str:
    return "an open size" if is_open(extent) else f"{extent!s:.40}"
