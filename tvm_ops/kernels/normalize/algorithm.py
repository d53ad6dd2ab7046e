"""Normalisation, which memory bounds."""

import math

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program, streamed_if_over
from tvm_ops.kernels.normalize.tiling import Rows
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.plan import Knobs


class RowNormalize(Algorithm[Normalize]):
    name = "row_normalize"
    solves = Normalize
    timed = ("vectors", "streamed")

    def declines(self, problem: Normalize, machine: Machine) -> str | None:
        if problem.layout not in ("NCDHW", "NDHWC"):
            return "it takes no blocked layout"
        if problem.groups != problem.channels and (problem.groups < 1 or problem.channels % problem.groups):
            return "the groups must divide the channels"
        if problem.backward and problem.learnt_slopes:
            return "it has no gradient for learnt slopes"
        return None if problem.dtype in ("float32", "float64") else "it takes only float32 and float64"

    def choices(self, problem: Normalize, machine: Machine, threads: int) -> Choices:
        """A forward pass often overwrites x, whose lines it has just loaded, so streaming would not pay."""
        large = problem.backward and float(problem.x.nbytes) >= machine.last_level_bytes
        streamed = streamed_if_over(problem.x.nbytes, machine.streamed_bytes) if large else (0,)
        return {"vectors": (2, 4, 1), "streamed": streamed}

    def estimate(self, problem: Normalize, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(
            math.prod(_rows(problem, machine, knobs).grid.values()), {"memory": problem.nbytes / 8}
        )

    def build(self, problem: Normalize, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.normalize.compute import NormalizeStages
        from tvm_ops.kernels.stages.markers import outgrows
        from tvm_ops.schedules.normalize import schedule_normalize

        streamed = outgrows(problem.x.nbytes, machine.streamed_bytes) if knobs["streamed"] else False
        stages = NormalizeStages(problem, _rows(problem, machine, knobs), streamed)
        schedule_normalize(stages)
        return Program(stages.launches)


def _rows(problem: Normalize, machine: Machine, knobs: Knobs) -> Rows:
    return Rows(problem, machine.lanes(ITEM_BYTES[problem.dtype]), knobs["vectors"])
