"""Flips, weights and adds a window. A task works out the shares of some rows once, for all channels."""

from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Task, own_memory, stage
from tvm_ops.kernels.stages.dense import fetching_next_channel, named, volume
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, put
from tvm_ops.machine.table import Machine
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.problem.window_mean import WindowMean
from tvm_ops.schedules.elementwise import schedule_elementwise

_TASK_ROWS = 32  # whose shares stay in L1
_ZERO, _LARGEST = tirx.const(0, "float32"), tirx.max_value("float32")


def window_mean(problem: WindowMean, machine: Machine, knobs: Knobs) -> list[Launch]:
    """A vector holds cells of a row, reversed if x is flipped."""
    x, weights, _, old_means, old_totals = map(volume, problem.inputs)
    (means, totals), place = map(volume, problem.outputs), named(problem.inputs[2], "what", "axis")
    task, lanes = Task(plane=problem.patch[0], rows=ceil_div(problem.patch[1], _TASK_ROWS)), machine.lanes(4)
    patch, size = [*map(index, problem.patch)], [*map(index, problem.size)]
    starts = [place(what=0, axis=axis).astype("int64") for axis in range(3)]
    flipped = [place(what=1, axis=axis) > 0 for axis in range(3)]
    # The window's cells from `firsts` to `ends` lie within the volume.
    firsts = [tirx.max(-start, 0) for start in starts]
    ends = [tirx.min(patch[axis], size[axis] - start) for axis, start in enumerate(starts)]
    cells = {"row": _TASK_ROWS, "vector": ceil_div(problem.patch[2], lanes), "lane": lanes}
    old_shares, shares = (own_memory(name, cells, "float32") for name in ("old_shares", "shares"))

    def over_window(body: Callable[[At, At, Expr], Expr]) -> Callable[[At], Expr]:
        """`body` gets the cell in the window, that in the volume, and whether its lane is live."""

        def at_cell(at: At) -> Expr:
            d, h = firsts[0] + task.plane, firsts[1] + task.rows * _TASK_ROWS + at.row
            w = firsts[2] + at.vector * lanes
            own = at.moved(d=d, h=h, w=w + at.lane)
            target = at.moved(d=starts[0] + d, h=starts[1] + h, w=starts[2] + own.w)
            return only_if(all_of(d < ends[0], h < ends[1], w < ends[2]), body(own, target, own.w < ends[2]))

        return at_cell

    def weigh(own: At, target: At, live: Expr) -> Expr:
        total = old_totals(target) + weights(own)
        return (
            put(old_shares(own), old_totals(target) / total, live)
            + put(shares(own), weights(own) / total, live)
            + put(totals(target), total, live)
        )

    def blend(own: At, target: At, live: Expr) -> Expr:
        d, h = (tirx.Select(flipped[n], patch[n] - 1 - at, at) for n, at in enumerate((own.d, own.h)))
        value = te.if_then_else(flipped[2], x(own, d=d, h=h, w=patch[2] - 1 - own.w), x(own, d=d, h=h))
        old, old_share, share = old_means(target), old_shares(own), shares(own)
        # A step toward the value does not drift as two rounded shares do, but it would lose an infinity.
        step = value - old
        mean = tirx.Select(tirx.abs(step) <= _LARGEST, old + step * share, old * old_share + value * share)
        mean = fetching_next_channel(old_means, target, fetching_next_channel(x, own.moved(d=d, h=h), mean))
        return put(means(target), tirx.Select(tirx.EQ(old_share, _ZERO), value, mean), live)

    blending = stage("blend", {"channel": problem.channels} | cells, over_window(blend))
    schedule_elementwise(launch := Launch(task, stage("weigh", cells, over_window(weigh)), blending))
    return [launch]
