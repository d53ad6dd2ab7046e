"""The running mean of windows, which memory bounds."""

from tvm_ops.kernels.algorithm import Program
from tvm_ops.kernels.untuned import Untuned
from tvm_ops.machine.table import Machine
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.window_mean import WindowMean


class RowWindowMean(Untuned[WindowMean]):
    name = "row_window_mean"
    solves = WindowMean

    def build(self, problem: WindowMean, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.window_mean.compute import window_mean
        from tvm_ops.schedules.window_mean import schedule_window_mean

        schedule_window_mean(launch := window_mean(problem, machine.lanes(4)))
        return Program([launch])
