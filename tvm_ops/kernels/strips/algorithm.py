"""Convolutions whose groups are narrower than a vector, with channels last."""

import itertools

from tvm_ops.kernels.algorithm import DERIVED, Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.conv import costs
from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.refusals import why_not_fused
from tvm_ops.kernels.conv.sharing import LINE_CHANNELS, generalized, is_depthwise_in_vectors
from tvm_ops.kernels.strips.cost import estimate_gather, estimate_gradient
from tvm_ops.kernels.strips.tiling import GatherStrips, GradientStrips
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import is_open


class DepthwiseStrips(Algorithm[Conv]):
    """Each value is used too few times to repay a copy, so nothing is staged."""

    name = "depthwise_strips"
    solves = Conv
    derivable = ("bands", "strips")
    fitted = ("positions", "bands", "strips")
    timed = ("prefetched", "streamed")

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        members, lanes = problem.filters // problem.groups, machine.lanes(ITEM_BYTES[problem.sum_dtype])
        if problem.groups == 1 or problem.channels != problem.filters or lanes // 2 % members:
            return "it is for groups of as many filters as channels, several of which fill a vector"
        if problem.contraction == "weights" and members == 1:
            return "a staged kernel sums the weights of single channels faster"
        if {problem.x_layout, problem.y_layout} != {"NDHWC"}:
            return "it needs channels last"
        return "it would repeat a prologue for each tap" if problem.prologue.parts else why_not_fused(problem)

    def choices(self, problem: Conv, machine: Machine, threads: int) -> Choices:
        # Longer strips save instructions, but need more masks and take memory less in order.
        width = geometry_of(problem).sweeps[3]
        positions = {"positions": (4, 1, 2, 3) if width.taps <= 3 else (4, 1, 2, 3, 6, 8)}
        if problem.contraction == "weights":
            return positions | {
                "all_rows": (1, 0),
                "bands": (8, 1, 2, 4, 7, 14, 16),
                "parts": costs.part_counts(threads),
                "prefetched": (1, 0),
            }
        height, target = geometry_of(problem).sweeps[2], problem.target
        shares_rows = height.phases == abs(height.spacing) == 1 and height.taps > height.step
        # A streamed line must be written by one store.
        in_lines = machine.vector_bytes == LINE_BYTES and target.dtype == problem.sum_dtype
        in_lines = in_lines and target.shape[1] * ITEM_BYTES[target.dtype] % LINE_BYTES == 0
        large = is_open(target.nbytes) or target.nbytes > machine.last_level_bytes
        return positions | {
            "lines": (1, 2) if shares_rows else (1,),
            "bands": (4, 1, 2, 8, 16),
            "strips": (16, 1, 2, 4, 8, 32),
            "prefetched": (1, 0),
            "streamed": (1, 0) if in_lines and large else (0,),
        }

    def menu(self, kind: Conv, machine: Machine, threads: int) -> list[Knobs]:
        """Each register tile, since the best one follows the window and not the channels."""
        has_phases = any(
            sweep.phases > 1 for sweep in geometry_of(kind).sweeps
        )  # staging those may be faster
        if kind.contraction == "weights" or has_phases or not kind.is_depthwise or kind.x_dtype != "float32":
            return []
        choices = self.choices(kind, machine, threads)
        usual = {knob: values[0] for knob, values in choices.items()} | dict.fromkeys(
            ("bands", "strips"), DERIVED
        )
        # With a stride, the prefetches of two lines would come at once and outnumber the miss buffers.
        lines = choices["lines"] if geometry_of(kind).sweeps[2].step == 1 else (1,)
        tiles = itertools.product(choices["positions"], lines)
        return [usual | {"positions": positions, "lines": lines} for positions, lines in tiles]

    def generalized(self, kind: Conv, machine: Machine, knobs: Knobs) -> Conv:
        """A lone vector of channels stays fixed, since its loop would cost a third more."""
        is_shared = kind.channels != LINE_CHANNELS and knobs["bands"] == DERIVED
        is_shared = is_shared and is_depthwise_in_vectors(kind, LINE_CHANNELS)
        return generalized(kind, LINE_CHANNELS, LINE_CHANNELS) if is_shared else kind

    def estimate(self, problem: Conv, machine: Machine, knobs: Knobs) -> Estimate | None:
        if problem.contraction == "weights":
            return estimate_gradient(GradientStrips(problem, machine, knobs))
        return estimate_gather(GatherStrips(problem, machine, knobs))

    def build(self, problem: Conv, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.strips.gather import StripGather
        from tvm_ops.kernels.strips.gradient import StripGradient
        from tvm_ops.schedules.strips import schedule_gather, schedule_gradient

        if problem.contraction == "weights":
            gradient = StripGradient(GradientStrips(problem, machine, knobs))
            schedule_gradient(gradient)
            return Launches(gradient.collection.launches)
        gather = StripGather(GatherStrips(problem, machine, knobs))
        schedule_gather(gather)
        return Launches(
            gather.operands.around(gather.launch, gather.borders.launch if gather.borders else None),
            [gather.packing],
        )
