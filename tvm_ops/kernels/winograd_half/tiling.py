"""Which channels share a scale, and the error that follows from it."""

import math
from typing import Any

from tvm_ops.kernels.stages.word import Word
from tvm_ops.kernels.winograd.tiling import TileBlocks, WinogradTiling
from tvm_ops.kernels.winograd.transforms import Transform
from tvm_ops.machine.table import Machine
from tvm_ops.problem.conv import HALF_RMS_BOUND, Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import capped, ceil_div, divides, round_up

PAIR = Word(2, "int16")
# The largest 2-norms of a span's integers, before rounding adds half the root of their count. Their product
# is under 2^31, so by Cauchy-Schwarz no sum overflows. A single weight is held to the source's limit too.
SOURCE_NORM, WEIGHT_NORM = 32700.0, 65400.0
ROUNDING_VARIANCE = 1 / 12
# Channels that share a scale. The error grows with their root: in tiles of 4x4x4 it is 6e-4 with these.
SPAN = 32
# A layer whose error passes the bound is summed term by term, which ordinary data must never cause.
_MOST_ERROR = 0.7 * HALF_RMS_BOUND


def _amplification(transform: Transform) -> float:
    """Of the variance of rounding, over all of a tile's outputs, for uncorrelated data."""
    a, g, b = transform.a.T.repeat(transform.folds, 0), transform.g, transform.b
    return float((a**2).sum(1) @ ((g**2).sum(1) * (b**2).sum(1)) / (((a.T[:, None] * g.T) @ b) ** 2).sum())


class HalfTiling(WinogradTiling):
    """At each point, a tile's channels are cut into `spans`, each with a scale of its own. A span's products
    are summed in integers, and the spans in float32.

    A task makes one pass, so that it quantises each point once.
    """

    may_halve_rows = False
    row_tile_weights = (64 * 64, 128 * 128)  # with fewer, L2 holds them all beside a block of one

    def __init__(self, problem: Conv, machine: Machine, knobs: Knobs) -> None:
        pass_tiles = ceil_div(TileBlocks(problem, machine, knobs, False).filter_tiles, knobs["filter_tasks"])
        super().__init__(problem, machine, {**knobs, "pass_tiles": pass_tiles}, False)
        self.channels = channels = self.geometry.source_channels
        self.source_lanes = self.line(channels)[1]
        self.span = capped(SPAN, round_up(channels, PAIR.size * self.source_lanes))
        self.spans, self.pairs = ceil_div(channels, self.span), ceil_div(channels, PAIR.size)

    def has_pair(self, pair: Any) -> Any:
        """Whether that one of some span exists. It is a TVM expression."""
        return divides(self.span, self.channels) or pair < self.pairs

    @property
    def is_exact_enough(self) -> bool:
        """By the RMS error of uncorrelated data. Smooth data has less."""
        variance = capped(SPAN, self.channels) * ROUNDING_VARIANCE * (SOURCE_NORM**-2 + WEIGHT_NORM**-2)
        return math.sqrt(variance * math.prod(map(_amplification, self.transforms))) <= _MOST_ERROR
