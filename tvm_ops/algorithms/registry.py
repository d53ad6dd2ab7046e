"""The explicit list of algorithms."""

from typing import Any

from tvm_ops.algorithms.base import Algorithm
from tvm_ops.algorithms.channelwise import BlockedSum, GlobalAverage, TiledLrn, TiledReorder
from tvm_ops.algorithms.direct import Depthwise, Direct, DirectRows, Literal
from tvm_ops.algorithms.network import NETWORK_ALGORITHMS
from tvm_ops.algorithms.pool import TiledPool
from tvm_ops.algorithms.scatter import ScatteredMaxGradient
from tvm_ops.algorithms.winograd import Winograd
from tvm_ops.problem.base import Problem

_LISTED: tuple[Algorithm[Any], ...] = (
    Direct(),
    DirectRows(),
    Depthwise(),
    Winograd(),
    Literal(),
    TiledPool(),
    GlobalAverage(),
    ScatteredMaxGradient(),
    BlockedSum(),
    TiledReorder(),
    TiledLrn(),
    *NETWORK_ALGORITHMS,
)
ALGORITHMS = {algorithm.name: algorithm for algorithm in _LISTED}


def algorithms_for(problem: Problem) -> list[Algorithm[Any]]:
    """Those that solve this type of problem. Each may still decline it."""
    return [algorithm for algorithm in _LISTED if isinstance(problem, algorithm.solves)]
