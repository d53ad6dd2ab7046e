"""A network as a list of nodes. A value is the number of the node that makes it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tvm_ops.graph.fusion import Task
    from tvm_ops.graph.lowering import Lowering
    from tvm_ops.graph.program import Buffer

PLANAR, CHANNELS_LAST = "NCDHW", "NDHWC"
Shape = tuple[int, ...]
Triple = tuple[int, int, int]


class Operator(ABC):
    """A frozen dataclass of options that hold for any batch and spatial sizes."""

    @abstractmethod
    def shape(self, *inputs: Any, **_: Any) -> Shape:
        """The result's, from those of the inputs. Raises ValueError for inputs that do not fit.

        Batch and spatial sizes may be open. They meet only + - * and //, and tests that lead to that error.
        """

    @abstractmethod
    def lower(self, into: "Lowering", task: "Task") -> "Buffer":
        """Adds the steps of a task that this operator heads, and returns the buffer of its result."""


@dataclass(frozen=True)
class Input:
    """An array that the caller holds and that no step writes: a volume, a weight or a per-channel vector."""

    layout: str


class Node(NamedTuple):
    operator: Any  # an Operator or an Input
    inputs: tuple[Any, ...]  # values, with None for an optional one that is absent
    shape: Shape  # NCDHW for a volume, with leading unit axes for 1D and 2D
    dtype: str


def computed_in(dtype: str) -> str:
    """16-bit arrays are widened as they are read, and rounded only where they leave the network."""
    return "float64" if dtype == "float64" else "float32"


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def input(self, shape: Shape, dtype: str = "float32", layout: str = "") -> int:
        """`layout` is an Operand's: PLANAR or CHANNELS_LAST, an order of "OIDHW", or "" for a vector."""
        self.nodes.append(Node(Input(layout), (), shape, dtype))
        return len(self.nodes) - 1

    def add(self, operator: Operator, *inputs: Any) -> int:
        """Raises ValueError, and adds nothing, if the inputs do not fit the operator."""
        nodes = self.nodes
        shape = operator.shape(*[None if each is None else nodes[each].shape for each in inputs])
        nodes.append(Node(operator, inputs, shape, computed_in(nodes[inputs[0]].dtype)))
        return len(nodes) - 1


def check_per_channel(channels: int, **vectors: Shape | None) -> None:
    for name, shape in vectors.items():
        if shape is not None and shape != (channels,):
            raise ValueError(f"{name} must hold one value for each of {channels} channels, not shape {shape}")
