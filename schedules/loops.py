"""Loop transforms that all schedules share.

Stages are indexed by their task first, then by tile, and last by vector lane, so placing one under a
loop of its consumer needs no splitting and leaves its own axes as the innermost loops.
"""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, te, tirx
from tvm.s_tir import Schedule

from tvm_ops.kernels.stages.markers import WHOLE, index
from tvm_ops.machine.table import LINE_BYTES

Loop = Any
TRANSPOSED = "tvm_ops.transposed"
TRANSPOSED_ROWS = 4


def _widen_reads(function: Any) -> Any:
    """Declares that consumers read all of each stage's `whole` axes, which is what compute_at goes by."""
    whole: dict[str, int] = {}

    def widen(read: Any) -> Any:
        kept = len(read.region) - whole.get(read.source.name, 0)
        full = [ir.Range.from_min_extent(index(0), extent) for extent in list(read.source.shape)[kept:]]
        return tirx.BufferRegion(read.source, [*list(read.region)[:kept], *full])

    def rewrite(block: Any) -> Any:
        reads = [widen(read) for read in block.reads]
        whole[block.name_hint] = int(block.annotations.get(WHOLE, 0))
        parts = (block.name_hint, block.body, block.init, block.alloc_buffers, block.match_buffers)
        return s_tir.SBlock(block.iter_vars, reads, block.writes, *parts, block.annotations)

    return function.with_body(tvm_ffi.structural_map(function.body, (s_tir.SBlock, rewrite)))


def start(operands: Sequence[Any], results: Sequence[Any]) -> Schedule:
    """A schedule for a function of `operands`, inputs then outputs, that runs the `results` stages."""
    function = _widen_reads(te.create_prim_func([*operands, *results], index_dtype_override="int64"))
    return Schedule(function.with_attr("operand_count", len(operands)), error_render_level="fast")


def place(schedule: Schedule, name: str, loop: Loop, axes: int) -> list[Loop]:
    """Computes a stage under a loop of its consumers, and returns its innermost `axes` loops."""
    schedule.compute_at(name, loop, preserve_unit_loops=True)
    return schedule.get_loops(name)[-axes:]


def parallel(schedule: Schedule, loops: Sequence[Loop]) -> None:
    """Threads share out the iterations of this perfect nest. Call it before placing stages inside.

    The compiler fuses the nest last, which spares TVM's simplifier the divisions.
    """
    for loop in loops:
        schedule.parallel(loop)


def registers(schedule: Schedule, *loops: Loop) -> None:
    """Vectorises the last loop and unrolls the others."""
    *unrolled, lanes = loops
    for loop in unrolled:
        schedule.unroll(loop)
    schedule.vectorize(lanes)


def transposed(schedule: Schedule, rows: Loop, lanes: Loop) -> None:
    """Vectorises `lanes`, which reads with a stride, where `rows` just outside it reads contiguously.

    Four rows at a time are loaded as short vectors and transposed in registers.
    """
    extent = int(schedule.get(rows).extent)
    if extent % TRANSPOSED_ROWS == 0:
        schedule.annotate(schedule.split(rows, [None, TRANSPOSED_ROWS])[1], TRANSPOSED, 1)
    schedule.vectorize(lanes)


def accumulate(schedule: Schedule, name: str, loop: Loop, tile_axes: int, sum_axes: int) -> list[Loop]:
    """Places a sum whose last `tile_axes` axes stay in registers, and returns its reduction loops."""
    loops = place(schedule, name, loop, tile_axes + sum_axes)
    sum_in_registers(schedule, loops[tile_axes:], loops[:tile_axes])
    return loops[tile_axes:]


def sum_in_registers(schedule: Schedule, sums: Sequence[Loop], tile: list[Loop]) -> None:
    # The operands of the innermost unrolled loop are the ones held in registers, so it is the shortest.
    tile[:-1] = sorted(tile[:-1], key=lambda loop: -int(schedule.get(loop).extent))
    schedule.reorder(*sums, *tile)
    registers(schedule, *tile)


def stagger(schedule: Schedule, name: str, axis: int, item_bytes: int) -> None:
    """Makes an axis's stride an odd number of cache lines, so that its slices fall in different sets."""
    line = LINE_BYTES // item_bytes
    schedule.storage_align(name, 0, axis, 2 * line, line)


def fetch_under(schedule: Schedule, fetches: Sequence[Any], loop: Loop) -> None:
    """Places stages made by compute.prefetch in their slot's loop."""
    for fetch in fetches:
        schedule.unroll(place(schedule, fetch.op.name, loop, 1)[0])
