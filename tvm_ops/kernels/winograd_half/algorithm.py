"""Winograd's algorithm for `precision="half"`: twice the multiplications a cycle, and half the weights."""

import math

from tvm_ops.kernels.algorithm import Choices, Estimate, Launches
from tvm_ops.kernels.conv.sharing import LINE_CHANNELS, generalized, source_counts
from tvm_ops.kernels.winograd.algorithm import Winograd
from tvm_ops.kernels.winograd.tiling import TILE_KNOBS
from tvm_ops.kernels.winograd_half.cost import estimate_half
from tvm_ops.kernels.winograd_half.tiling import SPAN, HalfTiling
from tvm_ops.machine.table import Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import HALF_WINOGRAD, Knobs


class HalfWinograd(Winograd):
    name = HALF_WINOGRAD
    precision = "half"

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        if problem.precision != "half":
            return 'it needs precision="half"'
        if problem.contraction == "weights" or problem.sum_dtype != "float32":
            return "only forward passes and input gradients in float32 are quantised"
        return super().declines(problem, machine)

    def choices(self, problem: Conv, machine: Machine, threads: int) -> Choices:
        found = super().choices(problem, machine, threads)
        del found["pass_tiles"]
        return found

    def menu(self, kind: Conv, machine: Machine, threads: int) -> list[Knobs]:
        """The plans of float32, each with its tile cut down until it is exact enough."""
        choices = self.choices(kind, machine, threads)
        found: list[Knobs] = []
        for twin in Winograd().menu(kind, machine, threads):
            knobs = {knob: twin[knob] for knob in choices}
            while not HalfTiling(kind, machine, knobs).is_exact_enough:
                longest = max(TILE_KNOBS, key=knobs.__getitem__)
                knobs[longest] = max(tile for tile in choices[longest] if tile < knobs[longest])
            found += [] if knobs in found else [knobs]
        return found

    def generalized(self, kind: Conv, machine: Machine, knobs: Knobs) -> Conv:
        """Open channels come in whole spans."""
        general = super().generalized(kind, machine, {**knobs, "pass_tiles": 1})
        if general == kind or any(count % SPAN for count in source_counts(kind)):
            return kind
        return generalized(kind, SPAN, math.lcm(knobs["columns"] * machine.lanes(4), LINE_CHANNELS))

    def estimate(self, problem: Conv, machine: Machine, knobs: Knobs) -> Estimate | None:
        return estimate_half(HalfTiling(problem, machine, knobs), machine)

    def build(self, problem: Conv, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.winograd_half.gather import HalfGather
        from tvm_ops.schedules.winograd_half import schedule_half_gather, schedule_half_pack

        schedule_half_gather(gather := HalfGather(HalfTiling(problem, machine, knobs)))
        schedule_half_pack(gather.weights)
        return Launches(gather.launches, gather.weights.launches)
