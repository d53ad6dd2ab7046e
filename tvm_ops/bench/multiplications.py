"""The multiplications that a plan cannot do without."""

import math

from tvm_ops.kernels.conv.instructions import word_of
from tvm_ops.kernels.registry import ALGORITHMS
from tvm_ops.kernels.winograd.algorithm import PhasedWinograd
from tvm_ops.kernels.winograd.tiling import TileBlocks
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES, Problem
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Plan


def float32_flops(problem: Problem, plan: Plan, machine: Machine) -> float:
    """The float32 operations that would take as long at the peak rate. A lane of narrow values counts once.

    Winograd counts the products in its domain for the plan's tile, as if no tile overhung, and no transform.
    """
    if not isinstance(problem, Conv):
        return problem.flops
    algorithm, flops = ALGORITHMS[plan.algorithm], float(problem.flops)
    word = word_of(problem, machine, bool(plan.knobs.get("paired")))
    if algorithm.family == "winograd":
        tiling = TileBlocks(problem, machine, plan.knobs, isinstance(algorithm, PhasedWinograd))
        geometry, word = tiling.geometry, tiling.word
        products = math.prod(
            each.points * each.folds * sweep.target / each.outputs
            for each, sweep in zip(tiling.transforms, geometry.sweeps[1:], strict=True)
        )
        flops = min(
            flops, 2 * products * problem.batch * geometry.groups * geometry.channels * geometry.filters
        )
    return flops / word.size * ITEM_BYTES[problem.sum_dtype] / 4
