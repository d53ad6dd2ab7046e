"""Resampling one axis after another, with no gather.

D and H are blends of whole rows. A task then transposes its rows, one to each lane, so that W is a blend of
whole vectors too, and transposes the result back.
"""

import math
from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Stage, Task, memory, own_memory, stage
from tvm_ops.kernels.stages.dense import fetching_next_channel, named, volume
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, put
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES, Operand
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resample import Resample, ResampleLabels, Tabulated
from tvm_ops.problem.sizes import ceil_div, round_up
from tvm_ops.schedules.resample import schedule_labels, schedule_resample

_VECTORS = 4  # of sums in registers, which hide the latency of an addition
# Along D. With 28 taps, a task's part of the planes that it reads then stays in L2.
_TASK_CELLS, _TASK_PLANES = 1024, 64


class _Table:
    """Of one axis. Past the end of y it repeats its last entry."""

    def __init__(self, cells: Operand, weights: Operand) -> None:
        self._cells, self._weights = named(cells, "out", "tap"), named(weights, "out", "tap")
        self._last, self.taps = index(cells.shape[0] - 1), {"tap": cells.shape[1]}

    def cell(self, out: Expr, tap: Expr) -> Expr:
        return self._cells(out=tirx.min(out, self._last), tap=tap).astype("int64")

    def term(self, out: Expr, tap: Expr, read: Callable[[Expr], Expr]) -> Expr:
        return read(self.cell(out, tap)) * self._weights(out=tirx.min(out, self._last), tap=tap)

    def pair(self, out: Expr, read: Callable[[Expr], Expr]) -> Expr:
        """In this order the multiplication that is fused is the one that a loop over the taps fuses."""
        return self.term(out, 1, read) + self.term(out, 0, read)


def _tables(problem: Tabulated) -> list[_Table]:
    return [_Table(*problem.inputs[first : first + 2]) for first in (1, 3, 5)]


def _stored(problem: Tabulated, task: Task, columns: Stage, lanes: int) -> Stage:
    """Transposes a task's `columns` into its rows of y."""
    y, (_, height, width) = volume(*problem.outputs), problem.out

    def store(at: At) -> Expr:
        h, w = task.rows * lanes + at.row, at.vector * lanes + at.lane
        value = columns(w=w, row=at.row).astype(problem.outputs[0].dtype)
        return put(y(task, h=h, w=w), value, all_of(h < index(height), w < index(width)))

    return stage("result", {"vector": ceil_div(width, lanes), "row": lanes, "lane": lanes}, store)


def resample(problem: Resample, machine: Machine, knobs: Knobs) -> list[Launch]:
    lanes = machine.lanes(ITEM_BYTES[problem.dtype])
    (along_d, along_h, along_w), dtype, run = _tables(problem), problem.dtype, _VECTORS * lanes
    (depth, height, width), (out_d, out_h, out_w) = problem.size, problem.out
    area, tile = height * width, {"vector": _VECTORS, "lane": lanes}
    x = memory("x", {"channel": problem.channels, "d": depth, "cell": area}, dtype)
    limits = named(problem.inputs[-1], "channel", "d", "end")
    # Each row is read and written in whole runs, so a plane ends with room for the last.
    planes = memory(
        "planes", {"channel": problem.channels, "d": out_d, "cell": round_up(area, run) + run}, dtype
    )

    def cell_of(at: At) -> Expr:
        return (at.run * _VECTORS + at.vector) * lanes + at.lane

    part = Task(
        channel=problem.channels, cells=ceil_div(area, _TASK_CELLS), planes=ceil_div(out_d, _TASK_PLANES)
    )

    def in_part(at: At, body: Callable[[Expr, Expr], Expr]) -> Expr:
        d, first = part.planes * _TASK_PLANES + at.plane, part.cells * _TASK_CELLS
        needed = all_of(d < index(out_d), first + at.run * run < index(area))
        return only_if(needed, body(d, first + cell_of(at)))

    def plane_term(at: At) -> Expr:
        def read(source: Expr, cell: Expr) -> Expr:
            return te.if_then_else(cell < index(area), x(part, d=source, cell=cell), tirx.const(0, dtype))

        return in_part(at, lambda d, cell: along_d.term(d, at.tap, lambda source: read(source, cell)))

    axes = {"plane": _TASK_PLANES, "run": _TASK_CELLS // run} | tile
    plane_sums = stage("plane_sums", axes, plane_term, along_d.taps)

    def keep_plane(at: At) -> Expr:
        return in_part(at, lambda d, cell: put(planes(part, d=d, cell=cell), plane_sums(at)))

    across_planes = Launch(part, stage("keep_planes", axes, keep_plane))

    task = Task(channel=problem.channels, d=out_d, rows=ceil_div(out_h, lanes))
    # The spare vector keeps rows of 1,024 cells out of each other's cache sets.
    rows = own_memory("rows", {"row": lanes, "w": round_up(width, run) + lanes}, dtype)
    columns = own_memory("columns", {"w": round_up(width, lanes), "row": lanes}, dtype)
    blended = own_memory("blended", {"w": round_up(out_w, max(lanes, _VECTORS)), "row": lanes}, dtype)

    def row_term(at: At) -> Expr:
        h = task.rows * lanes + at.row
        return along_h.term(h, at.tap, lambda source: planes(task, cell=source * index(width) + cell_of(at)))

    axes = {"row": lanes, "run": ceil_div(width, run)} | tile
    row_sums = stage("row_sums", axes, row_term, along_h.taps)
    keep_rows = stage("keep_rows", axes, lambda at: put(rows(at, w=cell_of(at)), row_sums(at)))
    transposed = stage("transposed", columns.axes, lambda at: put(columns(at), rows(at)))

    def column_term(at: At) -> Expr:
        return along_w.term(at.run * _VECTORS + at.vector, at.tap, lambda w: columns(w=w, row=at.lane))

    axes = {"run": ceil_div(out_w, _VECTORS)} | tile
    column_sums = stage("column_sums", axes, column_term, along_w.taps)

    def keep_column(at: At) -> Expr:
        clipped = operated("min", operated("max", column_sums(at), limits(task, end=0)), limits(task, end=1))
        return put(blended(w=at.run * _VECTORS + at.vector, row=at.lane), clipped)

    keep_columns = stage("keep_columns", axes, keep_column)
    in_plane = Launch(task, keep_rows, transposed, keep_columns, _stored(problem, task, blended, lanes))
    schedule_resample(across_planes, in_plane, (plane_sums, row_sums, column_sums))
    return [across_planes, in_plane]


def resample_labels(problem: ResampleLabels, machine: Machine, knobs: Knobs) -> list[Launch]:
    """A task takes its rows through one channel after another, and keeps only the best so far."""
    (along_d, along_h, along_w), width, (out_d, out_h, out_w) = _tables(problem), problem.size[2], problem.out
    x, labels, lanes = volume(problem.inputs[0]), named(problem.inputs[-1], "channel"), machine.lanes(4)
    task, zero = Task(d=out_d, rows=ceil_div(out_h, lanes)), tirx.const(0, "float32")
    cells = {"w": round_up(out_w, lanes), "row": lanes}
    best, chosen = own_memory("best", cells, "float32"), own_memory("chosen", cells, "int32")

    def begin(at: At) -> Expr:
        if problem.regions:
            return put(chosen(at), tirx.const(0, "int32"))
        return put(chosen(at), labels(channel=0)) + put(best(at), tirx.const(-math.inf, "float32"))

    def row(at: At) -> Expr:
        def read(d: Expr, h: Expr) -> Expr:
            return te.if_then_else(at.w < index(width), x(at, d=d, h=h), zero)

        out = task.rows * lanes + at.row
        value = along_h.pair(out, lambda h: along_d.pair(task.d, lambda d: read(d, h)))
        for tap in (0, 1):
            value = fetching_next_channel(
                x, at.moved(d=along_d.cell(task.d, tap), h=along_h.cell(out, 1)), value
            )
        return value

    channels, padded = {"channel": problem.channels}, round_up(width, lanes)
    rows = stage("rows", channels | {"row": lanes, "w": padded}, row, whole_from="row")
    columns = stage("columns", channels | {"w": padded, "row": lanes}, rows, whole_from="w")

    def compare(at: At) -> Expr:
        logit = along_w.pair(at.w, lambda w: columns(at, w=w))
        if problem.regions:
            return put(chosen(at), tirx.Select(logit > zero, labels(at), chosen(at)))
        wins = tirx.Or(logit > best(at), tirx.And(tirx.isnan(logit), tirx.Not(tirx.isnan(best(at)))))
        label, largest = tirx.Select(wins, labels(at), chosen(at)), tirx.Select(wins, logit, best(at))
        return put(chosen(at), label) + put(best(at), largest)

    start, choose = stage("start", cells, begin), stage("choose", channels | cells, compare)
    launch = Launch(task, start, choose, _stored(problem, task, chosen, lanes))
    schedule_labels(launch, rows, columns)
    return [launch]
