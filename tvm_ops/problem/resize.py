"""Resampling a volume to another size."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent

# All but the first take the nearest cell, and say how a coordinate is rounded to one.
MODES = ("linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners")
TIE = 1e-6


@dataclass(frozen=True)
class Resize(Problem):
    """ONNX's Resize of D, H and W, or with `backward` the gradient of x. A scale of 0 stands for out / size.

    With `single`, coordinates are rounded to float32 at the steps where PyTorch rounds them. Its "nearest" is
    then "floor" and "asymmetric", and its "nearest-exact" is "round_prefer_ceil" and "half_pixel".

    With `onnx_runtime` instead, they are rounded where ONNX Runtime rounds them, which divides by the scale.
    It takes a coordinate within TIE of a half for a tie, and copies a volume that keeps its size.
    """

    op: ClassVar[str] = "resize"
    extent_fields = ("batch", "size", "out", "channels")

    batch: Extent
    channels: Extent
    size: tuple[Extent, Extent, Extent]
    out: tuple[Extent, Extent, Extent]
    mode: str = "linear"
    coordinates: str = "half_pixel"
    _: KW_ONLY
    scales: tuple[float, float, float] = (0.0, 0.0, 0.0)
    single: bool = False
    onnx_runtime: bool = False
    backward: bool = False
    layout: str = "NCDHW"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for value, known in ((self.mode, MODES), (self.coordinates, COORDINATES)):
            if value not in known:
                raise ValueError(f"{value!r:.40} is not one of {', '.join(known)}")
        if not all(0 <= scale < 2**31 for scale in self.scales):
            raise ValueError(f"a volume cannot be scaled by {self.scales}")

    def keeps(self, axis: int) -> bool:
        """Whether D, H or W stays as it is."""
        return bool(
            self.size[axis] == self.out[axis] and (self.scales[axis] in (0, 1) or self.size[axis] == 1)
        )

    @property
    def taps(self) -> tuple[int, ...]:
        """The cells of x that one of y blends, along D, H and W."""
        return tuple(2 if self.mode == "linear" and not self.keeps(axis) else 1 for axis in range(3))

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (self._volume("grad_y", self.out) if self.backward else self._volume("x", self.size),)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self._volume("grad_x", self.size) if self.backward else self._volume("y", self.out),)

    def _volume(self, name: str, size: Sequence[Extent]) -> Operand:
        return Operand(name, (self.batch, self.channels, *size), self.dtype, self.layout)
