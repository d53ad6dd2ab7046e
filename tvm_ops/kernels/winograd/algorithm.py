"""Winograd's algorithm: fewer multiplications, for some additions and some rounding error."""

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.conv import costs
from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.refusals import why_not_fused
from tvm_ops.kernels.winograd import menu
from tvm_ops.kernels.winograd.cost import estimate_gather, estimate_gradient
from tvm_ops.kernels.winograd.tiling import (
    NEXT_TILE,
    NEXT_TILE_AND_STORES,
    TILE_KNOBS,
    WinogradGradientTiling,
    WinogradTiling,
    for_scattered_stores,
)
from tvm_ops.kernels.winograd.transforms import transform_of
from tvm_ops.machine.detection import cpu_name, is_intel
from tvm_ops.machine.table import Machine
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import is_open

_TILES = (4, 2, 3, 1, 6, 5)
_FEW_CHANNELS = 4  # the narrowest vector


class Winograd(Algorithm[Conv]):
    name = "winograd"
    solves = Conv
    family = "winograd"
    fitted = (*TILE_KNOBS, "run")
    derivable = ("row_tiles", "pass_tiles", "filter_tasks")
    phased = False

    def __init__(self) -> None:
        """The cost model tells only a block's prefetches from the rest, and takes the first of those. On
        Intel's cores one value was the fastest for every layer."""
        self._prefetches = (1, NEXT_TILE, NEXT_TILE_AND_STORES, 0)
        if is_intel(cpu_name()):
            self._prefetches, self.timed = (NEXT_TILE_AND_STORES, NEXT_TILE, 1, 0), ("prefetched",)

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        if reason := why_not_fused(problem):
            return reason
        # Geometry drops a lone window's stride. A tile would then mix the weights of different phases.
        axes = problem.axes if problem.contraction == "data" else geometry_of(problem).axes
        if any(axis.stride > 1 and axis.dilation > 1 and axis.kernel > 1 for axis in axes):
            return "an axis has both a stride and a dilation"
        if not all(transform_of(sweep, 1) for sweep in geometry_of(problem, phased=self.phased).sweeps[1:]):
            return "the kernel or the stride is too long for a tile"
        if all(axis.kernel <= axis.stride for axis in problem.axes):
            return "windows do not overlap, so there is nothing to share"
        return None

    def choices(self, problem: Conv, machine: Machine, threads: int) -> Choices:
        geometry, found = geometry_of(problem, phased=self.phased), {}
        for name, sweep in zip(TILE_KNOBS, geometry.sweeps[1:], strict=True):
            tiles = [
                tile
                for tile in _TILES
                if tile == 1 or (sweep.taps > sweep.step and tile < float(sweep.positions) + 2)
            ]
            # The search starts from F(2, r), which is always exact enough.
            found[name] = costs.first([tile for tile in tiles if transform_of(sweep, tile)], 2)
        uneven = not geometry.transposed and any(
            axis.kernel % axis.stride for axis in geometry.axes if axis.kernel > axis.stride
        )
        found["even"] = (0, 1) if uneven else (0,)
        is_planar = geometry.x.planar or geometry.y.planar
        # At an open size longer runs are mostly empty, and took 1.4x as long.
        long_runs = () if is_open(geometry.sweeps[-1].positions) else (32, 48)
        found["run"] = (4, 1, 2, 3, 5, 6, 7, 8, 12, 16, 24, *long_runs) if is_planar else (1,)
        found["prefetched"] = (1, 0) if is_planar else self._prefetches
        shapes = costs.tile_shapes(machine)
        if problem.contraction == "weights":
            return found | {
                "block_tiles": (32, 8, 12, 16, 24, 48, 64, 96, 128),
                "columns": shapes["columns"],
                "rows": shapes["rows"],
                "channels": costs.first(costs.channel_chunks(geometry.channels, 256), 32),
                "chunk": (2, 1, 3, 4, 5, 6, 8, 12, 16),
                "parts": costs.part_counts(threads),
            }

        return found | {
            "row_tiles": (2, 1, 3, 4, 5, 6, 7, 8, 12, 16),
            "rows": shapes["rows"],
            "columns": shapes["columns"],
            "pass_tiles": (1, 2, 3, 4, 6, 8),
            "filter_tasks": (1, 2, 3, 4, 6, 8, 16, 32, 64),
            "streamed": costs.streaming(problem, for_scattered_stores(machine)),
        }

    def menu(self, kind: Conv, machine: Machine, threads: int) -> list[Knobs]:
        return [] if self.phased else menu.plans(kind, machine, threads, self.choices(kind, machine, threads))

    def generalized(self, kind: Conv, machine: Machine, knobs: Knobs) -> Conv:
        return menu.most_open(kind, machine, knobs)

    def estimate(self, problem: Conv, machine: Machine, knobs: Knobs) -> Estimate | None:
        if problem.contraction == "weights":
            return estimate_gradient(WinogradGradientTiling(problem, machine, knobs, self.phased), machine)
        return estimate_gather(WinogradTiling(problem, machine, knobs, self.phased), machine)

    def build(self, problem: Conv, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.winograd.gather import WinogradGather
        from tvm_ops.kernels.winograd.gradient import WinogradGradient
        from tvm_ops.schedules.winograd import schedule_gather, schedule_gradient, schedule_pack

        if problem.contraction == "weights":
            schedule_gradient(
                gradient := WinogradGradient(WinogradGradientTiling(problem, machine, knobs, self.phased))
            )
            return Launches(gradient.collection.launches)
        schedule_gather(gather := WinogradGather(WinogradTiling(problem, machine, knobs, self.phased)))
        schedule_pack(gather.weights)
        return Launches(gather.launches, gather.weights.launches)


class PhasedWinograd(Winograd):
    """For a strided stem. The transforms hold channels in their lanes, and its phases fill those."""

    name = "winograd_phases"
    phased = True

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        geometry = geometry_of(problem)
        if all(axis.stride == 1 for axis in geometry.axes) or geometry.transposed:
            return "its source has no phases"
        if problem.groups > 1 or problem.prologue.parts or any(axis.dilation > 1 for axis in geometry.axes):
            return "phases are not split with groups, a prologue or a dilation"
        if problem.sum_dtype == "int32":
            return "phases are not packed into words"
        if geometry.channels > _FEW_CHANNELS:
            return "the channels fill the lanes already"
        if any(axis.stride > axis.kernel for axis in geometry.axes):
            return "some phases have no tap"
        return super().declines(problem, machine)
