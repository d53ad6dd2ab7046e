"""Resampling by tables, which memory bounds. None of these has a knob."""

from tvm_ops.kernels.algorithm import Program
from tvm_ops.kernels.untuned import Untuned
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resample import MinMax, Resample, ResampleLabels, Take


class RowTake(Untuned[Take]):
    name = "row_take"
    solves = Take

    def build(self, problem: Take, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.resample.take import take
        from tvm_ops.schedules.resample import schedule_take

        schedule_take(launch := take(problem))
        return Program([launch])


class SeparableResample(Untuned[Resample]):
    name = "separable_resample"
    solves = Resample

    def build(self, problem: Resample, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.resample.compute import resample
        from tvm_ops.schedules.resample import schedule_resample

        schedule_resample(passes := resample(problem, machine.lanes(ITEM_BYTES[problem.dtype])))
        return Program([passes.across_planes, passes.in_plane])


class SeparableLabels(Untuned[ResampleLabels]):
    name = "separable_labels"
    solves = ResampleLabels

    def build(self, problem: ResampleLabels, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.resample.compute import resample_labels
        from tvm_ops.schedules.resample import schedule_labels

        schedule_labels(labelling := resample_labels(problem, machine.lanes(4)))
        return Program([labelling.launch])


class RowMinMax(Untuned[MinMax]):
    name = "row_min_max"
    solves = MinMax

    def build(self, problem: MinMax, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.kernels.resample.min_max import min_max
        from tvm_ops.schedules.resample import schedule_min_max

        launch, by_lane = min_max(problem, machine.lanes(ITEM_BYTES[problem.dtype]))
        schedule_min_max(launch, by_lane)
        return Program([launch])
