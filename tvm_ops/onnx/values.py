"""What a name in an ONNX graph stands for: a `Tensor` that kernels compute, or an array known at load.

A known array that depends on the inputs' sizes holds objects: integers and Sizes, or for floats Ratios.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tvm_ops.onnx.errors import Unsupported
from tvm_ops.problem.sizes import Extent

Extents = tuple[Extent, ...]
AxisMap = tuple[int, ...]  # for each axis of a tensor, the axis of a volume's NCDHW that it lies on
Slice = tuple[Extent, int, Extent]  # along one axis: the first cell, the step and the count
CHANNELS = 1


@dataclass(frozen=True)
class Tensor:
    """The graph's `value`, transposed to `order` and reshaped to `shape`. So those two move no data."""

    value: int
    shape: Extents
    order: AxisMap = (0, 1, 2, 3, 4)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @staticmethod
    def on_axes(value: int, shape: Extents, axis_map: AxisMap) -> "Tensor":
        return Tensor(value, tuple(shape), (*axis_map, *(axis for axis in range(5) if axis not in axis_map)))


Value = Tensor | np.ndarray
Integers = Value | list[int] | None  # an optional input, or the attribute that it was in older opsets


class Origin(NamedTuple):
    """The node that made a tensor. Patterns of several nodes are found by walking back through these."""

    operator: str
    inputs: tuple[Any, ...] = ()
    attributes: dict[str, Any] = {}  # noqa: RUF012


def channels_at(axis: int, rank: int) -> AxisMap:
    """The first other axis is the batch. As in 1D and 2D problems, leading spatial axes are left out."""
    if rank > 5:
        raise Unsupported(f"arithmetic on {rank} axes")
    others = [0, *range(7 - rank, 5)][: rank - 1]
    return (*others[:axis], CHANNELS, *others[axis:])[:rank]


def volume_shape(shape: Extents, axis_map: AxisMap) -> Extents:
    return tuple(shape[axis_map.index(axis)] if axis in axis_map else 1 for axis in range(5))


def long_axes(order: AxisMap, volume: Extents) -> list[int]:
    """Only their order matters in memory."""
    return [axis for axis in order if volume[axis] != 1]


def axis_of(axis: Any, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise ValueError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def axes_of(given: Integers, rank: int) -> list[int]:
    """None has no axes."""
    axes = [] if given is None else integers(given, "a list of axes")
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"axes {axes!s:.80} name one twice")
    return found


def with_rank(shape: Extents, rank: int) -> Extents:
    """With the leading unit axes that broadcasting gives it."""
    return (1,) * (rank - len(shape)) + shape


def spliced(shape: Extents, axis: int, *sizes: Extent) -> Extents:
    """With these in the place of that axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_constant(value: Any) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype != object


def constant(value: Value, role: str) -> np.ndarray:
    if isinstance(value, Tensor) or value.dtype == object:
        raise Unsupported(f"{role} that is not constant")
    return value


def extents(value: Value | list[int], role: str) -> list[Extent]:
    """Integers, which may depend on the inputs' sizes."""
    if isinstance(value, Tensor):
        raise Unsupported(f"{role} that depends on the values of an input, or inexactly on its sizes")
    if isinstance(value, list):
        return value
    items = value.ravel().tolist()
    if value.dtype.kind not in "iuO" or any(isinstance(item, float | tuple) for item in items):
        raise ValueError(f"{role} must hold integers")
    return items


def integers(value: Value | list[int], role: str) -> list[int]:
    return extents(value if isinstance(value, list) else constant(value, role), role)


def scalar(value: Value, role: str) -> float:
    if constant(value, role).size != 1:
        raise ValueError(f"{role} must be one number, not of shape {value.shape}")
    return float(constant(value, role).item())
