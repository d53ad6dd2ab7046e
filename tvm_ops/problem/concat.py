"""Concatenation along the channels, and its gradient."""

from dataclasses import dataclass
from typing import ClassVar

from tvm_ops.problem.base import Operand, Problem
from tvm_ops.problem.sizes import Extent


@dataclass(frozen=True)
class Concat(Problem):
    """Joins NDHWC volumes along their channels, or with `backward` splits one."""

    op: ClassVar[str] = "concat"
    extent_fields = ("batch", "size", "channels")

    batch: Extent
    channels: tuple[Extent, ...]
    size: tuple[Extent, Extent, Extent]
    dtype: str = "float32"
    backward: bool = False

    @property
    def parts(self) -> tuple[Operand, ...]:
        return tuple(self._volume(f"part{number}", count) for number, count in enumerate(self.channels))

    @property
    def whole(self) -> Operand:
        return self._volume("whole", sum(self.channels))

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (self.whole,) if self.backward else self.parts

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return self.parts if self.backward else (self.whole,)

    def _volume(self, name: str, channels: int) -> Operand:
        return Operand(name, (self.batch, channels, *self.size), self.dtype, "NDHWC")
