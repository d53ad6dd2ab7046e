"""The direct algorithms: every product of the definition, in a register tile."""

from tvm_ops.kernels.algorithm import DERIVED, Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.conv import costs
from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.instructions import pairs_bfloat16, word_of
from tvm_ops.kernels.conv.refusals import why_not_fused
from tvm_ops.kernels.direct.cost import estimate_gather, estimate_gradient
from tvm_ops.kernels.direct.menu import most_open, plans
from tvm_ops.kernels.direct.tiling import (
    BLOCK_KNOBS,
    NEXT_PANEL,
    PER_STEP,
    PER_TILE,
    Across,
    DirectTiling,
    GradientTiling,
    can_skip_staging,
)
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import is_open, round_up

_MAX_UNROLLED = 25  # steps of the sum in the two innermost loops
_LEAST_SUMMED_ROW = 48  # positions


class Direct(Algorithm[Conv]):
    """Vectors hold filters, and the source is broadcast."""

    name = "direct"
    solves = Conv
    across: Across = "filters"
    fitted = BLOCK_KNOBS
    derivable = ("chunk", "parts")

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        return why_not_fused(problem, holds_filters=self.across != "width")

    def choices(self, problem: Conv, machine: Machine, threads: int) -> Choices:
        geometry = geometry_of(problem)
        batch, depth, height, width = (sweep.positions for sweep in geometry.sweeps)
        widths = [
            *costs.even_sizes(width, 512),
            *(size for size in (12, 24, 48, 96, 192) if size < float(width)),
        ]
        shapes = costs.tile_shapes(machine)
        if self.across == "width":
            lanes = machine.lanes(ITEM_BYTES[problem.sum_dtype])
            widths = [round_up(size, lanes) for size in widths]
            if is_open(width) and problem.contraction == "weights":  # which copies a last block in full
                widths = [size for size in widths if size <= max(lanes, float(width))]
            shapes = {"rows": costs.first(shapes["rows"], 3), "columns": (4, 1, 2, 3, 8)}
        elif is_open(width) and problem.contraction == "weights" and height == 1:
            # A sum ends with the row, so a long block costs a short row little.
            widths = [size for size in widths if size >= _LEAST_SUMMED_ROW] or widths
        blocks = {
            "block_w": costs.first(widths, 32),
            "block_h": costs.first(costs.even_sizes(height, 32), 4),
            "block_d": costs.first(costs.even_sizes(depth, 16), 2),
            "block_n": (1,) if problem.epilogue.has_moments else costs.even_sizes(batch, 64),
            "chunk": (4, 1, 2, 3, 5, 6, 8, 12, 16, 32),
            "prefetched": self._prefetches(problem),
        }
        found = {"columns": shapes["columns"], "rows": shapes["rows"]} | blocks
        if problem.contraction == "weights":
            swaps = 2 if geometry.can_swap and self.across != "groups" else 1
            counts = (geometry.channels, geometry.filters)[:swaps]
            channels = [size for count in counts for size in costs.channel_chunks(count, 128)]
            splits = {"channels": costs.first(channels, 32), "parts": costs.part_counts(threads)}
            pairs = pairs_bfloat16(problem, machine) and self.across == "filters"
            paired = {"paired": (0, 1)} if pairs else {}
            return {"swapped": (0, 1)[:swaps]} | found | splits | {"staged": (1, 0)} | paired
        planar_patch = self.across == "width" or geometry.source.planar
        innermost = geometry.kernel[1] if planar_patch else float(geometry.source_channels)
        widest = word_of(problem, machine, paired=True)
        return found | {
            "staged": (1, 0) if can_skip_staging(problem, self.across, widest) else (1,),
            "filters_inner": (0, 1),
            "unrolled": (0, 1, 2) if innermost * geometry.kernel[2] <= _MAX_UNROLLED else (0,),
            "paired": (0, 1) if pairs_bfloat16(problem, machine) and self.across != "groups" else (0,),
            "streamed": costs.streaming(problem, machine),
        }

    def _prefetches(self, problem: Conv) -> tuple[int, ...]:
        per_tile = (0,) if is_open(problem.channels) else (PER_TILE, 0)
        if self.across != "filters":
            return per_tile
        return (
            (*per_tile, PER_STEP) if problem.contraction == "weights" else (*per_tile, PER_STEP, NEXT_PANEL)
        )

    def menu(self, kind: Conv, machine: Machine, threads: int) -> list[Knobs]:
        return [*plans(kind, machine, threads, self.across)]

    def generalized(self, kind: Conv, machine: Machine, knobs: Knobs) -> Conv:
        return most_open(kind, machine, self.across) if knobs["chunk"] == DERIVED else kind

    def estimate(self, problem: Conv, machine: Machine, knobs: Knobs) -> Estimate | None:
        if problem.contraction == "weights":
            return estimate_gradient(GradientTiling(problem, machine, self.across, knobs), machine)
        return estimate_gather(DirectTiling(problem, machine, self.across, knobs), machine)

    def build(self, problem: Conv, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.direct.gather import DirectGather
        from tvm_ops.kernels.direct.gradient import DirectGradient
        from tvm_ops.schedules.direct import schedule_gather, schedule_gradient, schedule_pack

        if problem.contraction == "weights":
            gradient = DirectGradient(GradientTiling(problem, machine, self.across, knobs))
            schedule_gradient(gradient)
            return Launches(gradient.collection.launches)
        gather = DirectGather(DirectTiling(problem, machine, self.across, knobs))
        schedule_gather(gather)
        schedule_pack(gather)
        return Launches(
            gather.operands.around(gather.launch, gather.borders.launch if gather.borders else None),
            [gather.packing],
        )


class DirectRows(Direct):
    """Vectors hold neighbouring cells of a row, and weights are broadcast: for few filters, or NCDHW."""

    name = "direct_rows"
    across = "width"

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        if is_open(problem.channels):
            return "its cost depends on the channels"
        if float(geometry_of(problem).sweeps[3].positions) < 3:
            return "rows are too short to fill a vector"
        return super().declines(problem, machine)


class Depthwise(Direct):
    """Vectors hold the filters of neighbouring groups, each reading source channels of its own."""

    name = "depthwise"
    across = "groups"

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        geometry = geometry_of(problem)
        if geometry.groups == 1 or geometry.target_channels >= machine.lanes(ITEM_BYTES[problem.sum_dtype]):
            return "it is for groups too small to fill a vector"
        return super().declines(problem, machine)
