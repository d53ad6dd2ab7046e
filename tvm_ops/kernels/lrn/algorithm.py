"""Local response normalisation, one tile at a time."""

from dataclasses import replace

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches
from tvm_ops.kernels.tiled.fitting import (
    TILE_KNOBS,
    Work,
    estimate_tiles,
    fit_tile,
    streaming,
    tile_choices,
)
from tvm_ops.kernels.tiled.tiling import Tiling, in_one_row
from tvm_ops.machine.table import Machine
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.plan import Knobs


class TiledLrn(Algorithm[Lrn]):
    name = "tiled_lrn"
    solves = Lrn
    timed = TILE_KNOBS

    def choices(self, problem: Lrn, machine: Machine, threads: int) -> Choices:
        return tile_choices(problem, machine, 16, 16)

    def estimate(self, problem: Lrn, machine: Machine, knobs: Knobs) -> Estimate | None:
        tiling = self._tiling(problem, machine, knobs)
        return estimate_tiles(problem, tiling, self._stages(problem, tiling))

    def build(self, problem: Lrn, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.lrn.compute import write_lrn
        from tvm_ops.kernels.tiled.fields import TileStages
        from tvm_ops.schedules.tiled import schedule_tile

        streamed = streaming(problem, machine, knobs, row_axes=3)
        tile = TileStages(self._tiling(problem, machine, knobs), streamed)
        write_lrn(replace(problem, size=(1, 1, problem.positions)), tile)
        schedule_tile(tile)
        return Launches([tile.launch])

    def _tiling(self, problem: Lrn, machine: Machine, knobs: Knobs) -> Tiling:
        result = in_one_row(problem.outputs[0])
        return fit_tile(result, machine, knobs, lambda tiling: self._stages(problem, tiling))

    def _stages(self, problem: Lrn, tiling: Tiling) -> list[Work]:
        """Neighbouring tiles both compute the channels between them."""
        channels, *size = tiling.tile
        return [
            ((min(channels + problem.before + problem.after, max(channels, problem.channels)), *size), 20)
        ]
