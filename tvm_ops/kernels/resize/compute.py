"""Resizing one axis after another. A task owns a block of x's rows, in either direction.

Only the pass along W looks up single cells, and it works on x's rows, which are the fewer in upsampling.
D and H are blends of whole rows, whatever the layout.
"""

from tvm import tirx

from tvm_ops.kernels.resize.tables import Table
from tvm_ops.kernels.resize.tiling import Blocks
from tvm_ops.kernels.stages.axes import At, Task, flatten, own_memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, dtype_of, in_whole_lines, index, only_if, put
from tvm_ops.kernels.stages.views import decode, encode, flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import ITEM_BYTES
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.resize import Resize
from tvm_ops.schedules.resize import schedule_resize, schedule_resize_gradient


def resize(problem: Resize, machine: Machine, knobs: Knobs) -> list[Launch]:
    blocks = Blocks(problem, machine)
    tables = [Table(problem, axis, spare, blocks.dtype) for axis, spare in enumerate(blocks.spare)]
    tabulating = Launch(Task(), *(each for table in tables for each in table.stages))
    if problem.backward:
        return [tabulating, _gradient(problem, blocks, tables)]
    (y,), row_bytes = problem.outputs, problem.out[2] * blocks.channels * ITEM_BYTES[problem.dtype]
    streamed = bool(knobs["streamed"]) and in_whole_lines(row_bytes, y.nbytes, machine.streamed_bytes)
    return [tabulating, _forward(problem, blocks, tables, streamed)]


def _forward(problem: Resize, blocks: Blocks, tables: list[Table], streamed: Expr) -> Launch:
    (depth, height, width), task = tables, Task(**blocks.grid)
    x, y, channels = flat(*problem.inputs), flat(*problem.outputs), index(blocks.channels)
    plane, row, column = (
        task.planes * blocks.planes,
        task.rows * blocks.rows,
        task.columns * index(blocks.columns),
    )
    copies = problem.taps == (1, 1, 1)  # then no type is converted
    held = {"plane": blocks.planes + depth.taps - 1, "row": blocks.rows + height.taps - 1}
    cells = {"cell": blocks.columns * blocks.channels}
    widened = own_memory("widened", held | cells, dtype_of(x(offset=0)) if copies else blocks.dtype)

    def widen(at: At) -> Expr:
        d, h, w = plane + at.plane, row + at.row, column + at.position
        taps = [
            x(offset=flatten([task.item, d, h, width.tap(w, tap), at.channel], blocks.x_shape))
            for tap in range(width.taps)
        ]
        # A vector of positions may pass the end of y, where the table repeats its last entry.
        needed = [d < index(depth.size), h < index(height.size), blocks.planar or w < index(width.out)]
        needed += [begin < end for begin, end in (depth.readers(d), height.readers(h))]
        value = width.blended(
            w, taps if copies else [decode(tap, problem.dtype, blocks.dtype) for tap in taps]
        )
        cell = at.position * channels + at.channel
        return only_if(all_of(*needed), put(widened(at, cell=cell), value))

    widening = stage("widening", held | {"position": blocks.columns, "channel": blocks.channels}, widen)

    def result(at: At) -> Expr:
        d, h = depth.first(plane) + at.plane, height.first(row) + at.row

        def in_plane(tap: int) -> Expr:
            place = {"plane": depth.tap(d, tap) - plane, "cell": at.cell}
            return height.blended(h, [widened(place, row=height.tap(h, t) - row) for t in range(height.taps)])

        value = depth.blended(d, [in_plane(tap) for tap in range(depth.taps)])
        target = y(offset=flatten([task.item, d, h, column, at.cell], blocks.y_shape))
        needed = all_of(d < depth.first(plane + blocks.planes), h < height.first(row + blocks.rows))
        live = at.cell < (index(width.out) - column) * channels
        return only_if(needed, put(target, value if copies else encode(value, problem.dtype), live, streamed))

    blended = stage("blended", {"plane": depth.out, "row": height.out} | cells, result)
    schedule_resize(launch := Launch(task, widening, blended), blocks)
    return launch


def _gradient(problem: Resize, blocks: Blocks, tables: list[Table]) -> Launch:
    (depth, height, width), task = tables, Task(**blocks.grid)
    grad_y, grad_x, channels = flat(*problem.inputs), flat(*problem.outputs), index(blocks.channels)
    d, row = task.planes, task.rows * blocks.rows

    def row_term(at: At) -> Expr:
        h = row + at.row
        (plane, planes_end), (line, lines_end) = depth.readers(d), height.readers(h)
        plane, line = plane + at.reader_d, line + at.reader_h
        value = grad_y(offset=flatten([task.item, plane, line, 0, at.cell], blocks.y_shape))
        weight = height.weighted(line, h, depth.weighted(plane, d, tirx.const(1, blocks.dtype)))
        return only_if(
            all_of(plane < planes_end, line < lines_end), decode(value, problem.dtype, blocks.dtype) * weight
        )

    axes = {"row": blocks.rows, "cell": width.out * blocks.channels}
    rows = stage("rows", axes, row_term, {"reader_d": depth.out, "reader_h": height.out})

    def cell_term(at: At) -> Expr:
        first, end = width.readers(at.position)
        w = first + at.reader
        return only_if(w < end, width.weighted(w, at.position, rows(at, cell=w * channels + at.channel)))

    axes = {"position": width.size, "row": blocks.rows, "channel": blocks.channels}
    narrowed = stage("narrowed", axes, cell_term, {"reader": width.out})

    def result(at: At) -> Expr:
        target = grad_x(offset=flatten([task.item, d, row + at.row, at.position, at.channel], blocks.x_shape))
        return only_if(row + at.row < index(height.size), put(target, encode(narrowed(at), problem.dtype)))

    axes = {"row": blocks.rows, "position": width.size, "channel": blocks.channels}
    schedule_resize_gradient(launch := Launch(task, stage("result", axes, result)), rows, narrowed, blocks)
    return launch
