"""Pieces of the cost model that the convolution algorithms share.

Figures are cycles of a core that starts two vector FMAs and two loads a cycle. They only need the right
shape: the planner scales each cause by a weight fitted to measurements.
"""

import math
from collections.abc import Sequence

from tvm_ops.kernels.conv.split import Split
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.base import Problem
from tvm_ops.problem.sizes import CLASS_SPREAD, Extent, ceil_div, is_open, usual
from tvm_ops.problem.strides import Strided

MAX_THREAD_BYTES = 12 << 20  # a plan that needs more scratch than this on each thread is not used
_ROUND_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 24, 28, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_FMA_LATENCY, _FAR_RUN_CYCLES = 4, 40
_ADDRESS_REGISTERS = 8  # rows that can each keep an address of their own in a register


def even_sizes(extent: Extent, largest: int) -> tuple[int, ...]:
    """Block sizes that cut an extent into nearly equal pieces, in steps of a third or more."""
    if is_open(extent):
        return tuple(size for size in _ROUND_SIZES if size <= min(largest, 2 * extent.typical))
    sizes = {
        ceil_div(extent, ceil_div(extent, size))
        for size in (*(2**n for n in range(11)), *(3 * 2**n for n in range(9)))
    }
    return tuple(sorted(size for size in sizes if size <= largest))


def channel_chunks(channels: int, largest: int) -> list[int]:
    """Even ones, and those that register tiles of six rows and vectors of eight lanes both divide."""
    return [*even_sizes(channels, largest), *(size for size in (24, 48, 96) if size < channels)]


def first(values: Sequence[int], wanted: int) -> tuple[int, ...]:
    """The distinct values, the one nearest to `wanted` first."""
    return tuple(sorted(set(values), key=lambda value: (abs(math.log(value / wanted)), value)))


def part_counts(threads: int) -> tuple[int, ...]:
    """Into how many parts a weight gradient's blocks may be split."""
    return tuple(dict.fromkeys((threads, 1, 2, 4, *(max(1, threads >> n) for n in range(1, 7)), 2 * threads)))


def streaming(problem: Problem, machine: Machine) -> tuple[int, ...]:
    """Only a result that outgrows the caches may be written past them. An open one may be that large."""
    nbytes = problem.outputs[0].nbytes
    largest = float(nbytes) * (CLASS_SPREAD if is_open(nbytes) else 1)
    return (0, 1) if largest > machine.last_level_bytes else (0,)


def tile_shapes(machine: Machine) -> dict[str, tuple[int, ...]]:
    """Rows and columns of a register tile. The first fills three quarters of the registers with sums."""
    if machine.registers >= 32:
        return {"rows": (6, 1, 2, 3, 4, 5, 7, 8, 9, 12, 14, 16), "columns": (4, 1, 2, 3)}
    return {"rows": (6, 1, 2, 3, 4, 5, 7, 8, 9, 12), "columns": (2, 1, 3, 4)}


def fits_registers(machine: Machine, rows: int, columns: int, word: Word, broadcast: bool = True) -> bool:
    """Sums, the operands that are held, one that passes through, and a product where there is no FMA."""
    held = min(rows, columns) if broadcast else columns + 1
    return (
        rows * columns + held + 1 + (not machine.has_fma or word.part.startswith("int")) <= machine.registers
    )


def overflow(size: float, capacity: float) -> float:
    """The share of a working set that misses a cache: none at half its capacity, nearly all at four times."""
    return max(0.0, 1 - capacity / (2 * size))


class Ledger:
    """Adds up a plan's cycles by cause."""

    def __init__(self, machine: Machine, item_bytes: int, prefetched: bool) -> None:
        self.machine, self.item_bytes, self.prefetched = machine, item_bytes, prefetched
        self.cycles: dict[str, float] = {}

    def charge(self, cause: str, cycles: float) -> None:
        self.cycles[cause] = self.cycles.get(cause, 0.0) + cycles

    def sums(self, steps: float, rows: int, columns: int, loads: float, word: Word, scattered: bool) -> None:
        """Steps of a register tile's sum. `scattered` rows are not at constant distances in memory."""
        loads += max(0, rows - _ADDRESS_REGISTERS) if scattered else 0
        sums = rows * columns * (2 if word.part == "int32" else 1)
        instructions = sums * (2 if word.part == "int16" else 1) + loads + 2
        self.charge("fma", steps * sums / 2)
        self.charge("stalls", steps * (max(sums / 2, loads / 2, _FMA_LATENCY, instructions / 4.5) - sums / 2))
        self.charge("operands", steps * loads * 0.1)
        # With no more sums than are in flight, any delay stalls the next step.
        self.charge("few_sums", steps * max(0, 3 * _FMA_LATENCY - sums) * 0.1)

    def traffic(
        self, cause: str, volume: Strided, box: Sequence[Extent], times: float, per_step: bool = False
    ) -> None:
        """Moving an (n, c, d, h, w) box through the caches: whole lines, and a stall for each run."""
        n, c, d, h, w = (
            min(float(extent), whole) for extent, whole in zip(box, volume.typical_shape, strict=True)
        )
        block = float(volume.block)
        run: float = self.item_bytes
        for extent, whole in zip(
            (min(c, block), w, h, d), (block, *volume.typical_shape[:1:-1]), strict=True
        ):
            run *= extent
            if extent < whole:
                break
        runs = n * c * d * h * w * self.item_bytes / run * times
        moved = runs * (run + LINE_BYTES / 2)
        nbytes = math.prod(volume.typical_shape) * self.item_bytes
        far = overflow(nbytes, self.machine.last_level_bytes)
        if (
            cause == "stream"
            and nbytes <= self.machine.streamed_bytes
            and not any(map(is_open, volume.shape))
        ):
            self.charge("evicted", moved / 8)  # a cache would have held it
        if cause == "read_in_place":  # the sums wait until the hardware has seen a run begin
            self.charge("far_runs", far * runs * _FAR_RUN_CYCLES)
        if cause == "write_in_place" and volume.planar:  # it follows too few planes to see a run begin
            self.charge("far_rows", far * runs * _FAR_RUN_CYCLES)
        if per_step:
            self.charge("per_step_traffic", moved / 100 + far * moved / 24)
            return
        prefetched = self.prefetched and cause not in ("stream", "write_in_place")
        self.charge(cause + "_prefetched" * prefetched, moved / 30)
        self.charge(
            cause + "_far" + "_prefetched" * prefetched,
            far * moved / (16 if prefetched or cause == "stream" else 8),
        )
        self.charge("runs" + "_prefetched" * prefetched, runs * 6)

    def staging(self, volume: Strided, box: Sequence[Extent], planar: bool, times: float) -> None:
        """Copying an (n, c, d, h, w) box into cache, or out of it."""
        n, c, d, h, w = map(usual, box)
        lanes, rows = self.machine.lanes(self.item_bytes), n * d * h * times
        by_row, by_channel = rows * c * (ceil_div(w, lanes) + 1), rows * (w * ceil_div(c, lanes) + 2)
        in_rows = volume.planar or (volume.is_narrow and not planar and c == volume.block)
        self.charge("copy", 1.5 * (by_row if in_rows else by_channel))
        if planar != volume.planar:
            # Fewer than four channels are turned one value at a time.
            self.charge("turn", (2 if c >= 4 else 6) * (by_row if planar else by_channel))

    def intermediates(self, working_set: float, written: float, read: float) -> None:
        """Transformed tiles: written scattered, and read in order."""
        self.charge("l2", (written + read) / 100)
        self.charge("l3", overflow(working_set, self.machine.l2_bytes) * (written + read / 2) / 30)
        self.charge(
            "far", overflow(working_set, self.machine.last_level_bytes / 4) * (written + read / 2) / 20
        )

    def collecting(self, split: Split, weights: int, round_cycles: float, in_vectors: bool = False) -> None:
        """The end of a weight gradient. It is written `in_vectors` where the filters are contiguous."""
        self.charge("rounds", split.tasks * float(split.rounds) * round_cycles)
        self.charge("collect", weights * ((0.3 if in_vectors else 1.5) + (split.parts > 1) * split.parts / 2))
