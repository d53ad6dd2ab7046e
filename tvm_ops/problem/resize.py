"""Resampling a volume to another size."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent

BLENDED_TAPS = {"linear": 2, "cubic": 4}
# The others take the nearest cell, and say how a coordinate is rounded to one.
MODES = (*BLENDED_TAPS, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
COORDINATES = (*CENTRED, "tf_half_pixel_for_nn", "asymmetric", "align_corners")
TIE = 1e-6


@dataclass(frozen=True)
class Resize(Problem):
    """ONNX's Resize of D, H and W, or with `backward` the gradient of x. A scale of 0 stands for out / size.

    With `single`, coordinates are rounded to float32 at the steps where PyTorch rounds them. Its "nearest" is
    then "floor" and "asymmetric", and its "nearest-exact" is "round_prefer_ceil" and "half_pixel".

    With `onnx_runtime` instead, they are rounded where ONNX Runtime rounds them, which divides by the scale.
    It takes a coordinate within TIE of a half for a tie, and copies a volume that keeps its size.

    A "cubic" tap outside x takes the nearest cell, or with `exclude_outside` leaves its weight to the others.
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
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    backward: bool = False
    layout: str = "NCDHW"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for value, known in ((self.mode, MODES), (self.coordinates, COORDINATES)):
            if value not in known:
                raise ValueError(f"{value!r:.40} is not one of {', '.join(known)}")
        if self.coordinates == "tf_half_pixel_for_nn" and self.mode in BLENDED_TAPS:
            raise ValueError(f"tf_half_pixel_for_nn takes the nearest cell, and cannot be {self.mode}")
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
        return tuple(1 if self.keeps(axis) else BLENDED_TAPS.get(self.mode, 1) for axis in range(3))

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (self._volume("grad_y", self.out) if self.backward else self._volume("x", self.size),)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self._volume("grad_x", self.size) if self.backward else self._volume("y", self.out),)

    def _volume(self, name: str, size: Sequence[Extent]) -> Operand:
        return Operand(name, (self.batch, self.channels, *size), self.dtype, self.layout)
