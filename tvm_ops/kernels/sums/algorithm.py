"""Channel sums and global averages."""

from dataclasses import replace

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Program
from tvm_ops.kernels.sums.tiling import ROWS_TOGETHER, Summation
from tvm_ops.kernels.tiled.fitting import (
    ENOUGH_TASKS,
    item_bytes,
)
from tvm_ops.kernels.tiled.tiling import in_one_row
from tvm_ops.kernels.tiled.windows import forward_windows
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS, Operand
from tvm_ops.problem.channelwise import ChannelSum, ItemSum
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.pool import Pool, Pooling
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, larger, round_up, smaller

_LEAST_TASK_BYTES, _LEAST_TASK_ROWS = 32 << 10, 128  # of a sum, whose every task also writes a partial result
_BLOCK_ROWS = 256  # a running float32 sum of this many terms keeps nearly all its digits
_SUM_CHOICES: Choices = {"registers": (4, 1, 2, 8), "row_kib": (8, 1, 2, 4)}


def _summation(x: Operand, results: Extent, machine: Machine, knobs: Knobs) -> Summation:
    batch, channels, _, _, positions = x.shape
    register, planar = machine.lanes(item_bytes(x)), x.layout == "NCDHW"
    items = 1 if results == batch else batch
    vectors: Extent
    width, vectors, all_rows = knobs["registers"] * register, 1, positions
    if planar:
        # Adding up the lanes at the end is scalar work, which a short row would not repay.
        width = width if float(positions * items) >= 64 * width else register
        all_rows = ceil_div(positions, width)
    elif x.layout in CHANNEL_BLOCKS:
        width = CHANNEL_BLOCKS[x.layout]
    else:
        width = register if is_open(channels) else min(width, channels)
        tiles = ceil_div(channels * item_bytes(x), knobs["row_kib"] << 10)
        vectors = ceil_div(channels, tiles * width)
    row_bytes = vectors * width * item_bytes(x)
    rows = round_up(ceil_div(all_rows, ceil_div(all_rows, _BLOCK_ROWS)), ROWS_TOGETHER)
    tiles = channels if planar else ceil_div(channels, vectors * width)
    blocks = ceil_div(all_rows, rows)
    worthwhile = items * all_rows // larger(_LEAST_TASK_ROWS, _LEAST_TASK_BYTES // row_bytes)
    parts = larger(1, smaller(smaller(ceil_div(ENOUGH_TASKS, results * tiles), worthwhile), items * blocks))
    return Summation(results, items, blocks, rows, planar, tiles, vectors, width, parts)


def _estimate_sum(x: Operand, results: Extent, machine: Machine, knobs: Knobs) -> Estimate:
    """Short pieces of long rows make more tasks, but the hardware prefetches them less well."""
    cut = _summation(x, results, machine, knobs)
    pieces = x.layout == "NDHWC" and float(cut.channel_tiles) > 1
    return Estimate(cut.tasks, {"memory": x.nbytes / 8 * (1 + pieces / 2 / knobs["row_kib"])})


def _build_sum(x: Operand, result: Operand, divisor: Extent, machine: Machine, knobs: Knobs) -> Program:
    from tvm_ops.kernels.sums.compute import BlockSums
    from tvm_ops.schedules.sums import schedule_sums

    sums = BlockSums(x, result, _summation(x, result.shape[0], machine, knobs), divisor)
    schedule_sums(sums)
    return Program(sums.launches)


class BlockedSum(Algorithm[ChannelSum]):
    name = "blocked_sum"
    solves = ChannelSum

    def choices(self, problem: ChannelSum, machine: Machine, threads: int) -> Choices:
        return _SUM_CHOICES

    def estimate(self, problem: ChannelSum, machine: Machine, knobs: Knobs) -> Estimate | None:
        results = problem.batch if isinstance(problem, ItemSum) else 1
        return _estimate_sum(self._terms(problem), results, machine, knobs)

    def build(self, problem: ChannelSum, machine: Machine, knobs: Knobs) -> Program:
        if isinstance(problem, ItemSum):
            return _build_sum(self._terms(problem), problem.outputs[0], problem.divisor, machine, knobs)
        result = Operand("sum", (1, problem.channels, 1, 1, 1), problem.out_dtype, "NDHWC")
        return _build_sum(self._terms(problem), result, 1, machine, knobs)

    def _terms(self, problem: ChannelSum) -> Operand:
        if problem.layout == "NDHWC" and not isinstance(problem, ItemSum):  # the batch is just more positions
            return replace(problem.x, shape=(1, problem.channels, 1, 1, problem.batch * problem.positions))
        return in_one_row(problem.x)


class GlobalAverage(Algorithm[Pooling]):
    """Unlike tiled pooling, it shares one window among many tasks, and vectorises within it."""

    name = "global_average"
    solves = Pooling

    def declines(self, problem: Pooling, machine: Machine) -> str | None:
        whole = all(window.is_global for window in forward_windows(problem)[1:])
        return (
            None
            if whole and problem.kind == "avg" and not problem.backward
            else "it only averages whole volumes"
        )

    def choices(self, problem: Pooling, machine: Machine, threads: int) -> Choices:
        return _SUM_CHOICES

    def estimate(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Estimate | None:
        return _estimate_sum(in_one_row(problem.x), problem.batch, machine, knobs)

    def build(self, problem: Pooling, machine: Machine, knobs: Knobs) -> Program:
        x = in_one_row(problem.x)
        divisor = problem.divisor if isinstance(problem, Pool) else None
        return _build_sum(x, problem.y, x.shape[-1] if divisor is None else divisor, machine, knobs)
