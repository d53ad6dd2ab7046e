"""The graph that a model's nodes are added to, with its constants and what it requires of sizes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ops.graph.lowering import Operator
from tvm_ops.graph.network import CHANNELS_LAST, PLANAR, Graph, Node, computed_in, memory_order
from tvm_ops.graph.open_program import Label
from tvm_ops.graph.rearrangement import Loop, Rearrangement
from tvm_ops.onnx.budget import Budget
from tvm_ops.onnx.errors import Unsupported
from tvm_ops.onnx.values import (
    CHANNELS,
    AxisMap,
    Extents,
    Origin,
    Slice,
    Tensor,
    Value,
    channels_at,
    constant,
    long_axes,
    volume_shape,
)
from tvm_ops.problem.arguments import MAX_ELEMENTS
from tvm_ops.problem.sizes import MAX_EXTENT, Extent, is_open, surely
from tvm_ops.runtime.program import Requirement

# Sizes are polynomials, so a chain of nodes could double their length with each.
_MOST_TERMS, _MOST_CHARACTERS = 64, 100_000
_MOST_CHANNELS = 2**24  # a vector of them is made at load


class Builder:
    def __init__(self, opset: int, budget: Budget, as_pytorch: bool) -> None:
        self.opset, self.as_pytorch, self.graph = opset, as_pytorch, Graph()
        self.constants: dict[int, np.ndarray] = {}
        self.requirements: dict[tuple[Extent, Extent, bool], Requirement] = {}
        self.labels: dict[int, Label] = {}
        self.label, self.place = Label("", ""), ""  # of the node that is being read
        self.axis_names: list[str | int] = []  # of all axes of all inputs. One without a name has its number
        self.broadcasts: set[tuple[Extent, Extent]] = set()  # sizes that are 1 or the second, in each call
        self.results = 1  # how many outputs that node has
        self.types: list[str] = []  # those that the file gives its inputs
        self.feeds_layers = False  # whether only a network's layers read its result
        self.shared: set[int] = set()  # values that several nodes read, or that leave
        # What some copies were made from. A later node may read that instead, and the copy then never runs.
        self.crops: dict[Tensor, tuple[Tensor, Mapping[int, Slice]]] = {}
        self.expansions: dict[Tensor, Value] = {}
        self.stacks: dict[Tensor, tuple[int, Sequence[Value]]] = {}  # an axis, and each of its cells
        self.origins: dict[Tensor, Origin] = {}
        # By a dequantised constant's id: that array, its steps from zero in int8, and each one's scale.
        self.quantized_weights: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self._widened: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._checked: set[Extents] = set()
        self.budget, self.spend = budget, budget.spend  # on constants that are made from the file's own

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

    def add(
        self,
        operator: Operator,
        *inputs: int | None,
        shapes: list[Extents] | None = None,
        dtype: str = "",
    ) -> int:
        """`shapes` stand in for those of the inputs, which are required to equal them.

        The result has the first input's type, unless `dtype` is given.
        """
        nodes = self.graph.nodes
        given: Any = shapes or [None if each is None else nodes[each].shape for each in inputs]
        for each in () if operator.takes_any_type else inputs:
            if each is not None and self.dtype_of(each) != "float32":
                raise Unsupported(f"a tensor of {self.dtype_of(each)}")
        shape = operator.shape(*given)
        self.check_volume(shape)
        nodes.append(Node(operator, inputs, shape, dtype or self.dtype_of(inputs[0] or 0)))
        self.labels[len(nodes) - 1] = self.label
        return len(nodes) - 1

    def applied(self, operator: Operator, x: Tensor, *operands: int | None, dtype: str = "") -> Tensor:
        """To the volume behind x. The result has x's shape and order of axes."""
        return replace(x, value=self.add(operator, x.value, *operands, dtype=dtype))

    def applied_in(self, axis_map: AxisMap, operator: Operator, x: Value, *operands: int | None) -> Tensor:
        """To x with its axes mapped so. The result has the sizes that the operator gives those axes."""
        return self.result(self.add(operator, self.volume(x, axis_map), *operands), axis_map)

    def result(self, value: int, axis_map: AxisMap) -> Tensor:
        """Those axes of a volume, as a tensor."""
        return Tensor.on_axes(value, tuple(self.shape_of(value)[axis] for axis in axis_map), axis_map)

    def rebuild(self, value: int, *inputs: int | None, operator: Operator | None = None) -> int:
        """Its node again, on other inputs or with other options."""
        rebuilt = self.add(operator or self.graph.nodes[value].operator, *inputs)
        self.labels[rebuilt] = self.labels[value]
        return rebuilt

    def check_volume(self, shape: Extents) -> None:
        if shape in self._checked:
            return
        if is_open(shape[CHANNELS]):
            raise Unsupported("a number of channels that depends on the size of an input")
        for extent in shape:
            self.require(1, extent, "an axis would be empty")
            self.require(extent, MAX_EXTENT, "an axis would be too long")
        self.require(shape[CHANNELS], _MOST_CHANNELS, "there would be too many channels")
        self.require(math.prod(shape), MAX_ELEMENTS, "there would be too many elements")
        self._checked.add(shape)

    def shape_of(self, value: int) -> Extents:
        return self.graph.nodes[value].shape

    def dtype_of(self, value: Value | int) -> str:
        """The type that kernels hold it in."""
        if isinstance(value, np.ndarray | np.generic):
            return held_as(value.dtype.name)
        return held_as(self.graph.nodes[value.value if isinstance(value, Tensor) else value].dtype)

    def sole_producer(self, value: Value | int, kind: Any) -> Node | None:
        """The node behind a value, if it is of that kind and nothing else reads it, so it may be rebuilt."""
        number = value.value if isinstance(value, Tensor) else value
        if not isinstance(number, int) or number in self.shared:
            return None
        return self.graph.nodes[number] if isinstance(self.graph.nodes[number].operator, kind) else None

    def origin(self, value: Value) -> Origin:
        """It names no operator for a constant or an input."""
        return (self.origins.get(value) if isinstance(value, Tensor) else None) or Origin("")

    def widened(self, half: np.ndarray) -> np.ndarray:
        """A float16 constant in float32. As a weight it is still stored in 16 bits."""
        wide = half.astype(np.float32)
        self._widened[id(wide)] = (wide, half)
        return wide

    def stored(self, array: np.ndarray, shape: Extents, layout: str = "") -> int:
        """A constant as an input of the graph."""
        array = array.astype(np.float32) if array.dtype == bool else array
        if not array.size:
            raise ValueError(f"a constant of shape {array.shape} is empty")
        if len(layout) == 5 and "O" in layout:
            array = self._widened.get(id(array), (array, array))[1]
        self.spend(0 if array.flags.c_contiguous else array.nbytes)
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
        merged = value.reshape(-1, *value.shape[-4:]) if value.ndim > 5 else value
        return replace(self.laid_out(merged, self.axis_map(merged)), shape=value.shape)

    def laid_out(self, value: Value, axis_map: AxisMap) -> Tensor:
        return Tensor.on_axes(self.volume(value, axis_map), value.shape, axis_map)

    def own_axis_map(self, tensor: Tensor) -> AxisMap | None:
        """None if it has been reshaped so that its axes are not the volume's."""
        volume = self.shape_of(tensor.value)
        long = long_axes(tensor.order, volume)
        if tensor.ndim > 5 or [volume[axis] for axis in long] != [each for each in tensor.shape if each != 1]:
            return None
        unit = [axis for axis in tensor.order if axis not in long]
        return tuple((unit if extent == 1 else long).pop(0) for extent in tensor.shape)

    def axes_of_channels(self, value: Value) -> list[int]:
        """The one, if any, that reshaping has left as the volume's channels, as in making tokens."""
        if not isinstance(value, Tensor) or (volume := self.shape_of(value.value))[CHANNELS] == 1:
            return []
        before = math.prod(volume[axis] for axis in value.order[: value.order.index(CHANNELS)])
        axes = (axis for axis, size in enumerate(value.shape) if size == volume[CHANNELS])
        return [axis for axis in axes if math.prod(value.shape[:axis]) == before]

    def axis_map(self, value: Value, shape: Extents | None = None) -> AxisMap:
        """One that needs no copy, if there is one that also suits a result of that `shape`."""
        shape = value.shape if shape is None else shape
        own = self.own_axis_map(value) if isinstance(value, Tensor) else None
        rank = len(shape)
        kept = self.axes_of_channels(value) if value.ndim == rank else []
        usual = [channels_at(axis, rank) for axis in (*kept, min(1, rank - 1), *reversed(range(rank)))]
        for axis_map in (own, *usual, (0, 2, 3, 4)[:rank]):
            if axis_map is not None and _suits(axis_map, shape):
                return axis_map
        raise Unsupported("a tensor of five axes that are all open")

    def volume(self, value: Value, axis_map: AxisMap) -> int:
        """The value in the graph that has those axes of this one. It is copied if need be."""
        shape = volume_shape(value.shape, axis_map)
        if not isinstance(value, Tensor):
            array = constant(value, "a tensor").reshape(*value.shape, *[1] * (5 - value.ndim))
            order = Tensor.on_axes(0, (), axis_map).order
            return self.stored(array.transpose(np.argsort(order)), shape, PLANAR)
        in_order = long_axes(value.order, shape) == long_axes(axis_map, shape)
        if in_order and self.shape_of(value.value) == shape:
            return value.value
        return self._copied(value, identity_loops(value.shape), (), axis_map).value

    def along_channels(self, value: Value, axis: int) -> Tensor:
        """On a volume whose channels are that axis. Of more than five, those on either side are merged."""
        if is_open(value.shape[axis]):
            raise Unsupported("an open axis")
        if value.ndim > 5:
            runs = (math.prod(value.shape[:axis]), value.shape[axis], math.prod(value.shape[axis + 1 :]))
            value, axis = replace(self.tensor(value), shape=runs), 1
        axis_map = self.axis_map(value)
        return self.laid_out(value, axis_map if axis_map[axis] == CHANNELS else channels_at(axis, value.ndim))

    def spatial_axis_map(self, tensor: Tensor, axes: list[int]) -> AxisMap:
        """One in which these axes are among D, H and W."""
        for axis_map in (self.axis_map(tensor), *itertools.permutations(range(5), tensor.ndim)):
            if all(axis_map[axis] > CHANNELS for axis in axes) and _suits(axis_map, tensor.shape):
                return axis_map
        raise Unsupported("so many axes at once")

    def strided_copy(self, tensor: Tensor, loops: Sequence[tuple[Loop, ...]], starts: Extents = ()) -> Tensor:
        """A copy, each of whose axes is some nested loops over those of the tensor."""
        for loop in itertools.chain(*loops):
            self.require(1, loop.count, "an axis would be empty")
        shape = tuple(math.prod(loop.count for loop in nested) for nested in loops)
        long = [
            [loop for loop in nested if loop.count != 1] for nested in (*loops, *identity_loops(tensor.shape))
        ]
        if long[: len(loops)] == long[len(loops) :]:
            return tensor
        if fits_volume(shape):
            return self._copied(tensor, loops, starts, self.axis_map(tensor, shape))
        folded = [tuple(itertools.chain(*loops[:-3])), *loops[-3:]]
        return replace(self._copied(tensor, folded, starts, (0, 2, 3, 4)), shape=shape)

    def _copied(
        self, tensor: Tensor, loops: Sequence[tuple[Loop, ...]], starts: Extents, axis_map: AxisMap
    ) -> Tensor:
        nested = tuple(loops[axis_map.index(axis)] if axis in axis_map else () for axis in range(5))
        composed = all(start == 0 for start in starts) and self._composed(tensor, nested)
        return self.result(composed or self._rearranged(tensor, nested, starts), axis_map)

    def _rearranged(self, tensor: Tensor, nested: tuple[tuple[Loop, ...], ...], starts: Extents) -> int:
        long = [axis for axis, size in enumerate(tensor.shape) if size != 1]
        axis_map = self.own_axis_map(replace(tensor, shape=tuple(tensor.shape[axis] for axis in long)))
        if axis_map is None:
            source, layout = self.dense(tensor)
            operator = Rearrangement(nested, starts, tensor.shape, layout)
        else:
            source, own = tensor.value, dict(zip(long, axis_map, strict=True))
            firsts = {own[axis]: start for axis, start in enumerate(starts) if axis in own}

            def on_volume(loop: Loop) -> Loop:
                return loop._replace(axis=own[loop.axis]) if loop.axis in own else Loop(0, 0, loop.count)

            nested = tuple(tuple(map(on_volume, each)) for each in nested)
            operator = Rearrangement(nested, tuple(firsts.get(axis, 0) for axis in range(5)))
        return self.add(operator, source)

    def _composed(self, tensor: Tensor, nested: Sequence[tuple[Loop, ...]]) -> int | None:
        """If a copy made the tensor, that copy can take these loops over its whole axes at once."""
        if not (node := self.sole_producer(tensor, Rearrangement)):
            return None
        earlier = [loop for axis in tensor.order for loop in node.operator.loops[axis] if loop.count != 1]
        meanings: dict[Loop, tuple[Loop, ...]] = {}
        for (whole,) in identity_loops(tensor.shape):
            meanings[whole] = ()
            while math.prod(loop.count for loop in meanings[whole]) != whole.count:
                if not earlier:
                    return None
                meanings[whole] += (earlier.pop(0),)
        for loop in itertools.chain(*nested):
            if loop.step == 0 or loop.count == 1:
                meanings[loop] = (Loop(0, 0, loop.count),)
        if earlier or not meanings.keys() >= {*itertools.chain(*nested)}:
            return None
        loops = tuple(tuple(part for loop in each for part in meanings[loop]) for each in nested)
        return self.add(replace(node.operator, loops=loops), *node.inputs)

    def finished_nodes(self) -> list[Node]:
        """Only now can a copy be told from the first part of a longer one."""

        def finished(node: Node) -> Node:
            copies = isinstance(node.operator, Rearrangement) and node.dtype == "float32"
            found = copies and node.operator.as_upsampling(self.shape_of(node.inputs[0]))
            return node._replace(operator=found) if found else node

        return list(map(finished, self.graph.nodes))

    def in_c_order(self, shape: Extents, channels_last: bool = False) -> tuple[Extents, str]:
        """A volume, and the layout in which its memory is an array of that shape."""
        if len(shape) > 5:
            shape = (math.prod(shape[:-4]), *shape[-4:])
        axis = len(shape) - 1 if channels_last else min(1, len(shape) - 1)
        if shape and (is_open(shape[axis]) or shape[axis] > _MOST_CHANNELS):
            rows = (math.prod(shape[:2]), *shape[2:]) if len(shape) == 5 else shape
            return volume_shape(rows, (0, 2, 3, 4)[: len(rows)]), PLANAR
        return volume_shape(shape, channels_at(axis, len(shape))), CHANNELS_LAST if channels_last else PLANAR

    def dense(self, tensor: Tensor) -> tuple[int, str]:
        """A value in the graph, and the layout in which it is this tensor in C order."""
        shape = self.shape_of(tensor.value)
        for layout in (PLANAR, CHANNELS_LAST):
            if long_axes(memory_order(layout), shape) == long_axes(tensor.order, shape):
                return tensor.value, layout
        whole = replace(tensor, shape=tuple(shape[axis] for axis in tensor.order))
        loops = identity_loops(whole.shape)
        return self._copied(whole, [loops[0] + loops[1], *loops[2:]], (), (0, 2, 3, 4)).value, PLANAR


def fits_volume(shape: Extents) -> bool:
    """With one axis on each of the volume's, whose channels cannot be open."""
    return len(shape) < 5 or (len(shape) == 5 and not all(map(is_open, shape)))


def held_as(dtype: str) -> str:
    """A truth is kept as the float 0 or 1."""
    return "float32" if dtype == "bool" else computed_in(dtype)


def identity_loops(shape: Extents) -> list[tuple[Loop, ...]]:
    return [(Loop(axis, 1, size),) for axis, size in enumerate(shape)]


def _suits(axis_map: AxisMap, shape: Extents) -> bool:
    return len(axis_map) == len(shape) and not is_open(volume_shape(shape, axis_map)[CHANNELS])


def check_simple(*extents: Extent) -> None:
    for extent in filter(is_open, extents):
        if len(extent.terms) > _MOST_TERMS or len(str(extent)) > _MOST_CHARACTERS:
            raise Unsupported("so intricate a dependence on open sizes")


def _shown(extent: Extent) -> str:
    return "an open size" if is_open(extent) else f"{extent!s:.40}"
