"""Sampling a volume at coordinates that another volume holds."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # on each axis, by mode
PADDINGS = ("zeros", "border", "reflection")
CUBIC_COEFFICIENT = -0.75
LONGEST_AXIS = 2**24  # of x. float32 cannot tell further cells apart.
FARTHEST = 2**22


@dataclass(frozen=True)
class GridSample(Problem):
    """ONNX's GridSample. The grid's `rank` channels are coordinates along W, H and D, from -1 to 1.

    They are scaled to cells in float32, and a tie between two cells goes to the even one. A coordinate counts
    as at most FARTHEST cells plus the axis's length from its start, and NaN as that far past it.
    """

    op: ClassVar[str] = "grid_sample"
    extent_fields = ("batch", "size", "out", "channels")

    batch: Extent
    channels: Extent
    size: tuple[Extent, Extent, Extent]
    out: tuple[Extent, Extent, Extent]
    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False
    _: KW_ONLY
    rank: int = 3
    layout: str = "NCDHW"  # of x and y
    grid_layout: str = "NDHWC"

    def __post_init__(self) -> None:
        for value, known in ((self.mode, TAPS), (self.padding, PADDINGS), (self.rank, (1, 2, 3))):
            if value not in known:
                raise ValueError(f"{value!r:.40} is not one of {', '.join(map(str, known))}")

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (
            Operand("x", (self.batch, self.channels, *self.size), "float32", self.layout),
            Operand("grid", (self.batch, self.rank, *self.out), "float32", self.grid_layout),
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (Operand("y", (self.batch, self.channels, *self.out), "float32", self.layout),)
