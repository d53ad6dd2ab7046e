"""The explicit list of algorithms."""

from typing import Any

from tvm_ops.kernels.algorithm import Algorithm
from tvm_ops.kernels.conv.reordering import Reordering
from tvm_ops.kernels.direct.algorithm import Depthwise, Direct, DirectRows
from tvm_ops.kernels.lrn.algorithm import TiledLrn
from tvm_ops.kernels.memory_bound import MEMORY_BOUND
from tvm_ops.kernels.pool.algorithm import TiledPool
from tvm_ops.kernels.pool_strips.algorithm import StripPool
from tvm_ops.kernels.products.algorithm import OnlineAttention, TiledProduct
from tvm_ops.kernels.scatter.algorithm import ScatteredMaxGradient
from tvm_ops.kernels.spread.algorithm import SpreadAverageGradient
from tvm_ops.kernels.strips.algorithm import DepthwiseStrips
from tvm_ops.kernels.sums.algorithm import BlockedSum, GlobalAverage
from tvm_ops.kernels.winograd.algorithm import PhasedWinograd, Winograd
from tvm_ops.kernels.winograd_half.algorithm import HalfWinograd
from tvm_ops.problem.base import Problem

_LISTED: tuple[Algorithm[Any], ...] = (
    Direct(),
    DirectRows(),
    Depthwise(),
    DepthwiseStrips(),
    Reordering(Winograd()),
    PhasedWinograd(),
    TiledPool(),
    GlobalAverage(),
    ScatteredMaxGradient(),
    StripPool(),
    SpreadAverageGradient(),
    BlockedSum(),
    TiledLrn(),
    *MEMORY_BOUND,
    TiledProduct(),
    OnlineAttention(),
    Reordering(HalfWinograd()),
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _LISTED}


def algorithms_for(problem: Problem) -> list[Algorithm[Any]]:
    """Those that solve this type of problem. Each may still decline it."""
    return [algorithm for algorithm in _LISTED if isinstance(problem, algorithm.solves)]
