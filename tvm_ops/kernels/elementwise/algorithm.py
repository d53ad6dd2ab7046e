"""Elementwise formulas, which memory bounds."""

import math

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program, streamed_if_over
from tvm_ops.kernels.elementwise.tiling import Runs
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS, ITEM_BYTES
from tvm_ops.problem.elementwise import Elementwise
from tvm_ops.problem.formula import MOST_INPUTS, MOST_WORDS
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import is_open

_SINGLE_PRECISION = {"erf", "gelu", "gelu_slope"}


class VectorElementwise(Algorithm[Elementwise]):
    name = "vector_elementwise"
    solves = Elementwise
    timed = ("streamed",)

    def declines(self, problem: Elementwise, machine: Machine) -> str | None:
        if problem.layout in CHANNEL_BLOCKS:
            return "it takes no blocked layout"
        if len(problem.formula) > MOST_WORDS or len(problem.spans) > MOST_INPUTS:
            return f"it takes at most {MOST_WORDS} words and {MOST_INPUTS} inputs"
        if problem.out_dtype == "float64" and _SINGLE_PRECISION.intersection(problem.formula):
            return "its error function has only the precision of float32"
        return "it does not saturate int64" if problem.out_dtype == "int64" and not problem.wraps else None

    def choices(self, problem: Elementwise, machine: Machine, threads: int) -> Choices:
        large = is_open(problem.y.nbytes) or problem.y.nbytes >= machine.last_level_bytes
        streamed = streamed_if_over(problem.y.nbytes, machine.streamed_bytes)
        return {"streamed": streamed if large and _runs(problem, machine).whole_vectors else (0,)}

    def estimate(self, problem: Elementwise, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(math.prod(_runs(problem, machine).grid.values()), {"memory": problem.nbytes / 8})

    def build(self, problem: Elementwise, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.elementwise.compute import elementwise_launch
        from tvm_ops.kernels.stages.markers import outgrows
        from tvm_ops.schedules.elementwise import schedule_elementwise

        streamed = outgrows(problem.y.nbytes, machine.streamed_bytes) if knobs["streamed"] else False
        launch = elementwise_launch(problem, _runs(problem, machine), streamed)
        schedule_elementwise(launch)
        return Program([launch])


def _runs(problem: Elementwise, machine: Machine) -> Runs:
    return Runs(problem, machine.lanes(max(ITEM_BYTES[problem.work_dtype], 4)))
