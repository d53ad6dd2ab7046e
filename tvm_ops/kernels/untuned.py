"""An algorithm with one plan."""

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, P
from tvm_ops.machine.table import Machine
from tvm_ops.problem.plan import Knobs


class Untuned(Algorithm[P]):
    """The only algorithm of a problem that memory bounds, so that its estimate decides nothing."""

    def choices(self, problem: P, machine: Machine, threads: int) -> Choices:
        return {}

    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        return Estimate(problem.extents[0], {"memory": problem.nbytes / 8})
