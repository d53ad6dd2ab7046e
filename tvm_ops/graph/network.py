"""A network as a list of nodes. A value is the number of the node that makes it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

PLANAR, CHANNELS_LAST = "NCDHW", "NDHWC"
Shape = tuple[int, ...]
Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Input:
    """An array that the caller holds and that no step writes: a volume, a weight or a per-channel vector."""

    layout: str


class Node(NamedTuple):
    operator: Any  # an Operator or an Input
    inputs: tuple[Any, ...]  # values, with None for an optional one that is absent
    shape: Shape  # NCDHW for a volume, with leading unit axes for 1D and 2D
    dtype: str


@dataclass(eq=False)
class Fusion:
    """The node `head`, and those after it that its kernel applies before it stores."""

    head: Node
    values: list[int]  # all of its nodes in order, of which only the last is stored
    folded: Node | None = None  # a normalisation by given statistics
    added: int | None = None  # a residual
    added_first: bool = False  # before the activation
    activation: Node | None = None
    pooled: Node | None = None  # a maximum, which is taken first since the rest keeps the order of values
    moment_groups: int = 0  # of the statistics that a convolution gathers for the normalisation after it
    in_prologue: bool = False  # then it has no kernel: those that read it apply it as they load
    users: list["Fusion"] = field(default_factory=list, repr=False)

    @property
    def result(self) -> int:
        return self.values[-1]

    @property
    def fixed_activation(self) -> Any:
        """Its Activation. None if it has none, or a PReLU, whose slopes are an input."""
        return getattr(self.activation.operator, "activation", None) if self.activation else None

    @property
    def residual(self) -> Any:
        return None if self.added is None else "before" if self.added_first else "after"


def computed_in(dtype: str) -> str:
    """16-bit floats are widened as they are read, and rounded only where they leave the network."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def memory_order(layout: str) -> tuple[int, ...]:
    """The axes of NCDHW, outermost first."""
    return tuple(map(PLANAR.index, layout))


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def input(self, shape: Shape, dtype: str = "float32", layout: str = "") -> int:
        """`layout` is an Operand's: PLANAR or CHANNELS_LAST, an order of "OIDHW", or "" for a vector."""
        self.nodes.append(Node(Input(layout), (), shape, dtype))
        return len(self.nodes) - 1

    def add(self, operator: Any, *inputs: Any) -> int:
        """Raises ValueError, and adds nothing, if the inputs do not fit the operator."""
        nodes = self.nodes
        shape = operator.shape(*[None if each is None else nodes[each].shape for each in inputs])
        nodes.append(Node(operator, inputs, shape, computed_in(nodes[inputs[0]].dtype)))
        return len(nodes) - 1


def check_per_channel(channels: int, **vectors: Shape | None) -> None:
    for name, shape in vectors.items():
        if shape is not None and shape != (channels,):
            raise ValueError(f"{name} must hold one value for each of {channels} channels, not shape {shape}")
