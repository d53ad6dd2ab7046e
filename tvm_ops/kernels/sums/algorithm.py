"""Channel sums and global averages."""

from abc import abstractmethod
from dataclasses import replace

from tvm_ops.kernels.algorithm import Algorithm, Choices, Estimate, Launches, P
from tvm_ops.kernels.sums.tiling import Summation
from tvm_ops.kernels.tiled.tiling import in_one_row
from tvm_ops.kernels.tiled.windows import forward_windows
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import Operand
from tvm_ops.problem.channelwise import ChannelSum, ItemSum
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.pool import Pool, Pooling
from tvm_ops.problem.sizes import Extent


class _Sum(Algorithm[P]):
    @abstractmethod
    def operands(self, problem: P) -> tuple[Operand, Operand, Extent]:
        """The terms in one row, the result as volumes of one cell, and its divisor."""

    def choices(self, problem: P, machine: Machine, threads: int) -> Choices:
        return {"registers": (4, 1, 2, 8), "row_kib": (8, 1, 2, 4)}

    def estimate(self, problem: P, machine: Machine, knobs: Knobs) -> Estimate | None:
        """Short pieces of long rows make more tasks, but the hardware prefetches them less well."""
        x, result, _ = self.operands(problem)
        cut = Summation(x, result.shape[0], machine, knobs)
        pieces = x.layout == "NDHWC" and float(cut.channel_tiles) > 1
        return Estimate(cut.tasks, {"memory": x.nbytes / 8 * (1 + pieces / 2 / knobs["row_kib"])})

    def build(self, problem: P, machine: Machine, knobs: Knobs) -> Launches:
        from tvm_ops.kernels.sums.compute import BlockSums
        from tvm_ops.schedules.sums import schedule_sums

        x, result, divisor = self.operands(problem)
        schedule_sums(sums := BlockSums(x, result, Summation(x, result.shape[0], machine, knobs), divisor))
        return Launches(sums.launches)


class BlockedSum(_Sum[ChannelSum]):
    name = "blocked_sum"
    solves = ChannelSum

    def operands(self, problem: ChannelSum) -> tuple[Operand, Operand, Extent]:
        x = in_one_row(problem.x)
        if isinstance(problem, ItemSum):
            return x, problem.outputs[0], problem.divisor
        if problem.layout == "NDHWC":  # the batch is just more positions
            x = replace(x, shape=(1, problem.channels, 1, 1, problem.batch * problem.positions))
        return x, Operand("sum", (1, problem.channels, 1, 1, 1), problem.out_dtype, "NDHWC"), 1


class GlobalAverage(_Sum[Pooling]):
    """Unlike tiled pooling, it shares one window among many tasks, and vectorises within it."""

    name = "global_average"
    solves = Pooling

    def declines(self, problem: Pooling, machine: Machine) -> str | None:
        whole = all(window.is_global for window in forward_windows(problem)[1:])
        averages = problem.kind == "avg" and not problem.backward
        return None if whole and averages else "it only averages whole volumes"

    def operands(self, problem: Pooling) -> tuple[Operand, Operand, Extent]:
        x, divisor = in_one_row(problem.x), problem.divisor if isinstance(problem, Pool) else None
        return x, problem.y, x.shape[-1] if divisor is None else divisor
