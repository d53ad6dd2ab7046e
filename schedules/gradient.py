"""Schedules of the weights contraction."""

from tvm.s_tir import Schedule

from tvm_ops.kernels.conv.gradient import GradientCompute
from tvm_ops.kernels.direct.gradient import DirectGradientCompute
from tvm_ops.schedules.loops import Loop, accumulate, fetch_under, parallel, place, registers, start
from tvm_ops.schedules.staging import stage_in


def start_gradient(compute: GradientCompute) -> tuple[Schedule, Loop, Loop]:
    """Schedules the collection of rounds and parts.

    Returns the loop to compute a round's total under, and the collector's loop over channels.
    """
    schedule = start(compute.tensors, [compute.result])
    if compute.collector is compute.result:
        loops = schedule.get_loops("result")
        parallel(schedule, loops[:4])
        schedule.vectorize(loops[-1])
        return schedule, loops[3], loops[5]
    loops = schedule.get_loops("result")
    parallel(schedule, loops[:5])
    accumulate(schedule, "merged", loops[-2], 1, 1)
    schedule.vectorize(loops[-1])
    *loops, round_ = schedule.get_loops("partial")
    parallel(schedule, loops[:4])
    schedule.reorder(round_, *loops[4:])
    schedule.vectorize(loops[-1])
    return schedule, round_, loops[5]


def sum_blocks(
    schedule: Schedule, round_loop: Loop, axes: int, sum_axes: int
) -> tuple[list[Loop], list[Loop]]:
    """Sums a block in a register tile, then adds that to the round's total, whose last `axes` axes are
    its own. Returns the total's loops, the one over blocks first, and the tile's reduction loops."""
    *loops, block = place(schedule, "total", round_loop, axes + 1)
    schedule.reorder(block, *loops)
    sums = accumulate(schedule, "sums", loops[-4], 3, sum_axes)
    registers(schedule, *loops[-3:])
    return [block, *loops], sums


def finish_sums(schedule: Schedule, block: Loop, sums: list[Loop]) -> None:
    """Zeroes the sums apart from their loops. TVM refuses to move stages after this."""
    schedule.decompose_reduction("sums", sums[0])
    schedule.decompose_reduction("total", block)


def schedule_direct_gradient(compute: DirectGradientCompute) -> Schedule:
    schedule, round_loop, _ = start_gradient(compute)
    (block, _, row_tile, *_), sums = sum_blocks(schedule, round_loop, 5, 4)
    item_bytes = compute.tiling.item_bytes
    fetch_under(schedule, compute.fetches, row_tile)
    if compute.tiling.staged:
        stage_in(schedule, compute.patch.staged, block, item_bytes)
    if compute.tiling.staged_grad:
        stage_in(schedule, compute.grad, block, item_bytes)
    finish_sums(schedule, block, sums)
    return schedule
