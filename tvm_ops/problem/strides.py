"""A layout as an index map."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand
from tvm_ops.problem.sizes import ceil_div


@dataclass(frozen=True)
class Strided:
    """Where (n, c, d, h, w) lies in memory. Channels come in contiguous runs of `block`, and the channel
    stride steps from run to run: NCDHW has runs of one, and NDHWC a single run."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: int

    @staticmethod
    def of(operand: Operand) -> "Strided":
        _, channels, depth, height, width = operand.shape
        block = channels if operand.layout == "NDHWC" else CHANNEL_BLOCKS.get(operand.layout, 1)
        run = math.prod((depth, height, width, block))
        strides = (ceil_div(channels, block) * run, run, height * width * block, width * block, block)
        return Strided(operand.shape, strides, block)

    @property
    def planar(self) -> bool:
        """Whether W is the contiguous axis, rather than the channels."""
        return self.block == 1

    def offset(self, at: Sequence[Any]) -> Any:
        """For integers and for TVM expressions alike."""
        n, c, d, h, w = at
        batch, run, depth, height, width = self.strides
        channel = c if self.block >= self.shape[1] else c // self.block * run + c % self.block
        return n * batch + d * depth + h * height + w * width + channel
