"""Pieces of the cost model that the convolution algorithms share.

Figures are cycles of a core that starts two vector FMAs and two loads a cycle. They only need the right
shape: the planner scales each cause by a weight fitted to measurements.
"""

import math
from collections import Counter
from collections.abc import Sequence

from tvm_ops.problem.base import ceil_div
from tvm_ops.problem.strides import Strided
from tvm_ops.schedules.machine import LINE_BYTES, Machine

MAX_THREAD_BYTES = 48 << 20  # a plan that needs more scratch than this on each thread is not used
LAST_LEVEL_BYTES = 16 << 20  # what a kernel can count on keeping in the last-level cache
_FMA_LATENCY = 4
_ADDRESS_REGISTERS = 8  # rows that can each keep an address of their own in a register


class Cycles(Counter):
    """Cycles by cause."""

    def charge(self, cause: str, cycles: float) -> None:
        self[cause] += cycles  # type: ignore[assignment]


def even_sizes(extent: int, largest: int) -> tuple[int, ...]:
    """Block sizes that cut an extent into nearly equal pieces, in steps of a third or more."""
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


def tile_shapes(machine: Machine) -> dict[str, tuple[int, ...]]:
    """Rows and columns of a register tile. The first fills three quarters of the registers with sums."""
    if machine.registers >= 32:
        return {"rows": (6, 1, 2, 3, 4, 5, 7, 8, 9, 12, 14, 16), "columns": (4, 1, 2, 3)}
    return {"rows": (6, 1, 2, 3, 4, 5, 7, 8, 9, 12), "columns": (2, 1, 3, 4)}


def fits_registers(machine: Machine, rows: int, columns: int, broadcast: bool = True) -> bool:
    """Sums, the operands that are held, and one that passes through."""
    held = min(rows, columns) if broadcast else 1
    return rows * columns + held + 1 + (machine.isa == "generic") <= machine.registers


def step_cycles(rows: int, columns: int, loads: float, scattered: bool = False) -> float:
    """One step of a register tile's sum. `scattered` rows are not at constant distances in memory."""
    loads += max(0, rows - _ADDRESS_REGISTERS) if scattered else 0
    return max(rows * columns / 2, loads / 2, _FMA_LATENCY, (rows * columns + loads + 2) / 4.5)


def charge_traffic(
    cycles: Cycles, volume: Strided, item_bytes: int, box: Sequence[int], times: float, cause: str
) -> None:
    """Moving an (n, c, d, h, w) box of a volume through the caches: whole lines, and a stall for each run."""
    n, c, d, h, w = (min(extent, whole) for extent, whole in zip(box, volume.shape, strict=True))
    extents = [
        (min(c, volume.block), volume.block),
        (w, volume.shape[4]),
        (h, volume.shape[3]),
        (d, volume.shape[2]),
    ]
    run = item_bytes
    for extent, whole in extents:
        run *= extent
        if extent < whole:
            break
    runs = n * c * d * h * w * item_bytes / run * times
    far = math.prod(volume.shape) * item_bytes > LAST_LEVEL_BYTES
    cycles.charge(f"{cause}_far" if far else cause, runs * (run + LINE_BYTES / 2) / (8 if far else 20))
    cycles.charge("runs", runs * 4)


def charge_staging(
    cycles: Cycles,
    machine: Machine,
    volume: Strided,
    item_bytes: int,
    box: Sequence[int],
    planar: bool,
    times: float,
) -> None:
    """Copying an (n, c, d, h, w) box into cache, or out of it."""
    n, c, d, h, w = box
    lanes, rows = machine.lanes(item_bytes), n * d * h * times
    by_row, by_channel = rows * c * (ceil_div(w, lanes) + 1), rows * (w * ceil_div(c, lanes) + 2)
    cycles.charge("copy", 1.5 * (by_row if volume.planar else by_channel))
    if planar != volume.planar:
        cycles.charge("turn", 2 * (by_row if planar else by_channel))
