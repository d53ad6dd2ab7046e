"""The direct algorithms: every product of the definition, in a register tile."""

import math

from tvm_ops.algorithms import costs
from tvm_ops.algorithms.base import PACKING_SHARE, Algorithm, Choices, Estimate, Program
from tvm_ops.problem.base import ITEM_BYTES, ceil_div, round_up
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.plan import Knobs
from tvm_ops.schedules.machine import LINE_BYTES, Machine
from tvm_ops.tiling.direct import Across, Blocking, DirectTiling, can_skip_staging
from tvm_ops.tiling.geometry import geometry_of
from tvm_ops.tiling.gradient import GradientTiling
from tvm_ops.tiling.words import pairs_bfloat16

_MAX_BLOCK_SUM = 1024  # terms that a weight gradient adds in one float32 run
_LITERAL_SLOWDOWN = 100  # keeps the planner from ever preferring it


class Direct(Algorithm[Conv]):
    """Vectors hold filters, and the source is broadcast."""

    name = "direct"
    solves = Conv
    across: Across = "filters"
    literal = False

    def choices(self, problem: Conv, machine: Machine, threads: int) -> Choices:
        geometry = geometry_of(problem)
        batch, depth, height, width = (sweep.positions for sweep in geometry.sweeps)
        vector = machine.lanes(ITEM_BYTES[problem.sum_dtype])
        widths = {*costs.even_sizes(width, 512), *(size for size in (12, 24, 48, 96, 192) if size < width)}
        if self.across == "width":
            widths = {round_up(size, vector) for size in widths}
        found = costs.tile_shapes(machine) | {
            "block_w": costs.first(list(widths), 32),
            "block_h": costs.first(costs.even_sizes(height, 32), 4),
            "block_d": costs.first(costs.even_sizes(depth, 16), 2),
            "block_n": costs.even_sizes(batch, 64),
            "chunk": (4, 1, 2, 3, 5, 6, 8, 12, 16, 32),
            "prefetched": (1, 0),
        }
        if self.across == "width":
            found |= {"rows": (3, 1, 2, 4, 5, 6, 7, 8, 9, 12), "columns": (4, 1, 2, 3, 8)}
        if problem.contraction == "weights":
            swaps = geometry.can_swap and self.across != "groups"
            counts = (geometry.channels, geometry.filters)[: 1 + swaps]
            channels = [size for count in counts for size in costs.channel_chunks(count, 128)]
            return (
                {"swapped": (0, 1)[: 1 + swaps]}
                | found
                | {
                    "channels": costs.first(channels, 32),
                    "parts": costs.part_counts(threads),
                    "staged": (1, 0),
                }
            )
        large = problem.outputs[0].nbytes > costs.LAST_LEVEL_BYTES
        return found | {
            "staged": (1, 0) if can_skip_staging(problem, self.across) else (1,),
            "filters_inner": (0, 1),
            "unrolled": (0, 1, 2)
            if geometry.source_channels * geometry.kernel[2] <= 16
            or geometry.source.planar
            or self.across == "width"
            else (0,),
            "paired": (0, 1) if pairs_bfloat16(problem, machine) and self.across != "groups" else (0,),
            "streamed": (0, 1) if large else (0,),
        }

    def estimate(self, problem: Conv, machine: Machine, knobs: Knobs) -> Estimate | None:
        if problem.contraction == "weights":
            return self._estimate_gradient(GradientTiling(problem, machine, self.across, knobs), machine)
        return self._estimate_gather(DirectTiling(problem, machine, self.across, knobs), machine)

    def _loads(self, tiling: Blocking) -> float:
        """In one step of the sum. Vectors along a row are unaligned, and strided ones are shuffled."""
        if self.across == "groups":
            return tiling.rows * tiling.columns + tiling.columns
        if self.across == "width":
            step = tiling.geometry.sweeps[3].step
            return tiling.rows * (1.5 if step == 1 else 2 * min(step + 1, 6)) + tiling.columns
        return tiling.rows + tiling.columns

    def _charge_patch(
        self,
        cycles: costs.Cycles,
        tiling: DirectTiling | GradientTiling,
        machine: Machine,
        channels: int,
        planar: bool,
        times: float,
    ) -> float:
        """Returns the bytes of a patch."""
        geometry, (n, d, h, w) = tiling.geometry, (window.cells for window in tiling.windows)
        read, copies = channels, 1
        if self.across == "groups":
            read = ceil_div(tiling.chunk_filters, geometry.target_channels) * channels
            copies, channels = channels * tiling.chunk_tiles, tiling.tile_filters
            regular = tiling.lanes % geometry.target_channels == 0 and geometry.source_channels <= 4
            copies *= 1 if geometry.source_channels == geometry.target_channels == 1 else 2 if regular else 6
        costs.charge_traffic(cycles, geometry.source, tiling.item_bytes, (n, read, d, h, w), times, "read")
        if tiling.staged:
            costs.charge_staging(
                cycles,
                machine,
                geometry.source,
                tiling.item_bytes,
                (n, channels, d, h, w),
                planar,
                times * copies,
            )
        rows = geometry.source_channels if self.across == "groups" else 1
        return n * d * h * w * channels * rows * tiling.item_bytes

    def _estimate_gather(self, tiling: DirectTiling, machine: Machine) -> Estimate | None:
        geometry, rows, columns, item = tiling.geometry, tiling.rows, tiling.columns, tiling.item_bytes
        if not costs.fits_registers(machine, rows, columns, self.across != "groups"):
            return None
        cycles, tasks = costs.Cycles(), math.prod(tiling.tasks)
        channels, kernel = geometry.source_channels, math.prod(geometry.kernel)
        patch = self._charge_patch(cycles, tiling, machine, channels, tiling.planar_patch, tasks)
        phases = math.prod(sweep.phases for sweep in geometry.sweeps)
        tiles = math.prod(tiling.blocks) * tiling.groups * tiling.filter_tiles * ceil_div(tiling.units, rows)
        steps = tiles * kernel * channels
        scattered = tiling.unit_block[3] % rows != 0
        cycles.charge("fma", steps * costs.step_cycles(rows, columns, self._loads(tiling), scattered))
        cycles.charge("operands", steps * self._loads(tiling) * 0.05)
        innermost = geometry.sweeps[3].taps if tiling.planar_patch or channels == 1 else channels
        cycles.charge("loops", steps / (innermost if innermost > 1 else channels) * 2)
        cycles.charge("tiles", tiles * phases * (10 + rows * columns * 1.5 + scattered * rows * 5))
        cycles.charge("tasks", tasks * 100)

        # What a register tile streams is in L1, in L2, or further out.
        panel = kernel * channels * tiling.tile_filters * item
        under_tile = kernel / phases * channels * rows * tiling.width_lanes * item
        weights = panel * (tiling.chunk_tiles if tiling.filters_inner else 1 / phases)
        if weights + under_tile > machine.l1_bytes:
            cycles.charge("l2", tiles * panel / 100)
        if patch > machine.l1_bytes and (not tiling.filters_inner or under_tile > machine.l1_bytes / 2):
            cycles.charge("l2", tiles * patch / ceil_div(tiling.units, rows) / 50)
        if weights + patch > machine.l2_bytes:
            cycles.charge("l3", tiles * (panel + patch / ceil_div(tiling.units, rows)) / 40)
        elif panel * tiling.filter_tiles + patch > machine.l2_bytes:
            cycles.charge("l3", tasks * panel * tiling.chunk_tiles / 20)

        n, d, h, w = (size * sweep.phases for size, sweep in zip(tiling.block, geometry.sweeps, strict=True))
        box = (n, tiling.chunk_filters, d, h, w)
        whole_lines = (
            tiling.row_cells if geometry.target.planar else tiling.tile_filters
        ) * item % LINE_BYTES == 0
        pitch = geometry.target.shape[4] if geometry.target.planar else geometry.target.block
        if tiling.streamed and (not whole_lines or pitch * item % LINE_BYTES or tiling.turned):
            return None
        costs.charge_traffic(
            cycles, geometry.target, item, box, tasks, "stream" if tiling.streamed else "write"
        )
        block = math.prod(box) * item if tiling.turned else 0
        if tiling.turned:
            costs.charge_staging(cycles, machine, geometry.target, item, box, self.across == "width", tasks)
            if self.across == "width" and geometry.sweeps[3].phases > 1:
                cycles.charge("turn", tasks * math.prod(box))
            if block > machine.l1_bytes:
                cycles.charge("l2", tasks * block / 20)
        cycles.charge("pack", PACKING_SHARE * tiling.problem.weight.elements * 1.5)
        return self._total(tasks, cycles, patch * tiling.staged + block)

    def _estimate_gradient(self, tiling: GradientTiling, machine: Machine) -> Estimate | None:
        geometry, split, rows, columns, item = (
            tiling.geometry,
            tiling.split,
            tiling.rows,
            tiling.columns,
            tiling.item_bytes,
        )
        if (
            not costs.fits_registers(machine, rows, columns, self.across != "groups")
            or tiling.units > _MAX_BLOCK_SUM
        ):
            return None
        cycles, tasks = costs.Cycles(), math.prod(split.tasks)
        blocks = tasks * split.rounds * split.round_blocks
        patch = self._charge_patch(cycles, tiling, machine, split.chunk_channels, tiling.planar_patch, blocks)
        box = (tiling.block[0], split.chunk_filters, *tiling.block[1:])
        costs.charge_traffic(cycles, geometry.y, item, box, blocks, "read")
        if tiling.staged_grad:
            costs.charge_staging(cycles, machine, geometry.y, item, box, self.across == "width", blocks)
        tiles = blocks / tiling.chunks * tiling.filter_tiles * tiling.row_tiles
        steps = tiles * tiling.units
        scattered = tiling.pairs > rows and (tiling.planar_patch or split.chunk_channels % rows != 0)
        cycles.charge("fma", steps * costs.step_cycles(rows, columns, self._loads(tiling), scattered))
        cycles.charge("operands", steps * self._loads(tiling) * 0.05)
        cycles.charge("loops", steps / tiling.unit_block[3] * (2 + scattered * rows / 2))
        cycles.charge("tiles", tiles * (10 + rows * columns * 2 + scattered * rows * 8))
        cycles.charge("tasks", blocks * 100)

        grad = math.prod(box) * item
        total = tiling.pairs * split.chunk_filters * tiling.width_lanes * item
        lines = tiling.units * (0 if tiling.planar_patch else min(LINE_BYTES, split.chunk_channels * item))
        if (
            grad / tiling.chunk_tiles + max(lines, patch if self.across == "groups" else 0)
            > machine.l1_bytes * 0.75
        ):
            cycles.charge("l2", tiles * (grad / tiling.chunk_tiles + lines) / 100)
        if patch > machine.l1_bytes:
            cycles.charge("l2", blocks * tiling.chunk_tiles * patch / 50)
        if patch + grad + total > machine.l2_bytes:
            cycles.charge("l3", blocks * (2 * total + patch * tiling.chunk_tiles) / 30)
        cycles.charge("collect", tasks * split.rounds * total / item * (1 if self.across == "width" else 0.5))
        cycles.charge("collect", tiling.problem.weight.elements * (1.5 + (split.parts > 1) * split.parts / 2))
        return self._total(tasks, cycles, patch + grad + total)

    def _total(self, tasks: int, cycles: costs.Cycles, thread_bytes: float) -> Estimate | None:
        if self.literal:
            cycles["fma"] *= _LITERAL_SLOWDOWN
        elif thread_bytes > costs.MAX_THREAD_BYTES:
            return None
        return Estimate(tasks, dict(cycles))

    def build(self, problem: Conv, machine: Machine, knobs: Knobs) -> Program:
        from tvm_ops.compute.direct import DirectCompute
        from tvm_ops.compute.direct_gradient import DirectGradientCompute
        from tvm_ops.schedules.direct import schedule_pack, schedule_run
        from tvm_ops.schedules.gradient import schedule_direct_gradient

        if problem.contraction == "weights":
            tiling = GradientTiling(problem, machine, self.across, knobs, self.literal)
            return Program(schedule_direct_gradient(DirectGradientCompute(tiling)))
        compute = DirectCompute(DirectTiling(problem, machine, self.across, knobs, self.literal))
        return Program(schedule_run(compute), schedule_pack(compute))


class DirectRows(Direct):
    """Vectors hold neighbouring cells of a row, and weights are broadcast: for few filters, or NCDHW."""

    name = "direct_rows"
    across = "width"

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        return "rows are too short to fill a vector" if geometry_of(problem).sweeps[3].positions < 3 else None


class Depthwise(Direct):
    """Vectors hold the filters of neighbouring groups, each reading source channels of its own."""

    name = "depthwise"
    across = "groups"

    def declines(self, problem: Conv, machine: Machine) -> str | None:
        geometry = geometry_of(problem)
        if geometry.groups == 1 or geometry.target_channels >= machine.lanes(ITEM_BYTES[problem.sum_dtype]):
            return "it is for groups too small to fill a vector"
        return None


class Literal(Direct):
    """Tests every term, and adds none for padding. It runs when another kernel meets a non-finite value."""

    name = "literal"
    family = "literal"
    literal = True
