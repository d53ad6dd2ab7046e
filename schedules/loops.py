"""Loop transforms that all schedules share.

A stage's leading axes are those of the loops that it goes under, and its last is the vector's lane. So
placing it needs no splitting, and leaves its own axes as the innermost loops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tvm import tirx
from tvm.s_tir import Schedule

from tvm_ops.machine.table import LINE_BYTES

if TYPE_CHECKING:
    from tvm_ops.kernels.stages.axes import At, Coordinates, Stage

Loop = Any
TRANSPOSED = "tvm_ops.transposed"
TRANSPOSED_ROWS = 4


def loops_of(schedule: Schedule, stage: Stage) -> At:
    return stage.named(schedule.get_loops(stage.name))


def place(schedule: Schedule, stage: Stage, under: Loop | None) -> At:
    """Computes a stage under a loop of its consumers, or with None once for the task. Returns its loops."""
    if under is not None:
        schedule.compute_at(stage.name, under, preserve_unit_loops=True)
    return loops_of(schedule, stage)


def extent_of(schedule: Schedule, loop: Loop) -> float:
    """Infinity for one that is known only at run time."""
    extent = schedule.get(loop).extent
    return int(extent) if isinstance(extent, tirx.IntImm) else math.inf


def registers(schedule: Schedule, *loops: Loop) -> None:
    """Vectorises the last loop and unrolls the others."""
    *unrolled, lanes = loops
    for loop in unrolled:
        schedule.unroll(loop)
    schedule.vectorize(lanes)


def in_vectors(schedule: Schedule, loop: Loop, lanes: int, most_unrolled: int = 0) -> Loop:
    """Returns the loop over the vectors. Unrolling that leaves only the last one masked."""
    vectors, lane = schedule.split(loop, [None, lanes])
    schedule.vectorize(lane)
    if extent_of(schedule, vectors) <= most_unrolled:
        schedule.unroll(vectors)
    return vectors


def transposed(schedule: Schedule, rows: Loop, lanes: Loop) -> None:
    """Vectorises `lanes`, which reads with a stride, where `rows` just outside it reads contiguously.

    Four rows at a time are loaded as short vectors and transposed in registers.
    """
    if extent_of(schedule, rows) % TRANSPOSED_ROWS == 0:
        schedule.annotate(schedule.split(rows, [None, TRANSPOSED_ROWS])[1], TRANSPOSED, 1)
    schedule.vectorize(lanes)


def micro_kernel(schedule: Schedule, sums: Stage, under: Loop) -> list[Loop]:
    """Keeps a tile of sums in registers through all of its steps, and returns the loops over those."""
    loops = place(schedule, sums, under)
    steps = [loops[axis] for axis in sums.over]
    # The operands of the innermost unrolled loop are the ones held in registers, so it is the shortest.
    tile = sorted((loops.row, loops.column), key=lambda loop: -extent_of(schedule, loop))
    schedule.reorder(*steps, *tile, loops.lane)
    registers(schedule, *tile, loops.lane)
    return steps


def zero_before(schedule: Schedule, sums: Stage, loop: Loop) -> None:
    """Starts a reduction apart from its loops. This comes last, since TVM moves no stage after it."""
    schedule.decompose_reduction(sums.name, loop)


def reduce_in_vectors(schedule: Schedule, sums: Stage, lanes: int, first_axis: str = "") -> None:
    """Each step of a reduction updates all of its axes, or those from `first_axis` on. It comes last."""
    loops, axes = loops_of(schedule, sums), list(sums.axes)
    inner = axes[axes.index(first_axis) :] if first_axis else axes
    steps = [loops[axis] for axis in sums.over]
    schedule.reorder(*steps, *(loops[axis] for axis in inner))
    in_vectors(schedule, loops[inner[-1]], lanes)
    zero_before(schedule, sums, steps[0])


def stagger(schedule: Schedule, stage: Stage, axis: str, item_bytes: int) -> None:
    """Makes an axis's stride an odd number of cache lines, so that its slices fall in different sets."""
    line = LINE_BYTES // item_bytes
    schedule.storage_align(stage.name, 0, list(stage.axes).index(axis), 2 * line, line)


def fetch_under(schedule: Schedule, fetches: Sequence[Stage], slot: Loop) -> None:
    for fetch in fetches:
        schedule.unroll(place(schedule, fetch, slot).piece_line)


def tabulate(schedule: Schedule, coordinates: Coordinates, under: Loop | None) -> None:
    schedule.unroll(place(schedule, coordinates.table, under).coordinate)
