"""A layout as an index map."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand
from tvm_ops.problem.sizes import Extent, ceil_div, surely

_FEW_CHANNELS = 4


@dataclass(frozen=True)
class Strided:
    """Where (n, c, d, h, w) lies in memory. Channels come in contiguous runs of `block`, and the channel
    stride steps from run to run: NCDHW has runs of one, and NDHWC a single run."""

    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    block: Extent

    @staticmethod
    def of(operand: Operand) -> "Strided":
        _, channels, depth, height, width = operand.shape
        block = channels if operand.layout == "NDHWC" else CHANNEL_BLOCKS.get(operand.layout, 1)
        run = math.prod((depth, height, width, block))
        strides = (
            (1 if block == channels else ceil_div(channels, block)) * run,
            run,
            height * width * block,
            width * block,
            block,
        )
        return Strided(operand.shape, strides, block)

    @property
    def planar(self) -> bool:
        """Whether W is the contiguous axis, rather than the channels."""
        return self.block == 1

    @property
    def is_narrow(self) -> bool:
        """Whether it has channels last, and so few that a row is best taken as one run."""
        return not self.planar and self.block == self.shape[1] and surely(self.block, _FEW_CHANNELS)

    @functools.cached_property
    def typical_shape(self) -> tuple[float, ...]:
        return tuple(map(float, self.shape))

    def offset(self, at: Sequence[Any], lowered: Callable[[Extent], Any]) -> Any:
        """For TVM expressions. `lowered` makes one of an open extent."""
        n, c, d, h, w = at
        batch, run, depth, height, width = map(lowered, self.strides)
        channel = c if surely(self.shape[1], self.block) else c // self.block * run + c % self.block
        return n * batch + d * depth + h * height + w * width + channel
