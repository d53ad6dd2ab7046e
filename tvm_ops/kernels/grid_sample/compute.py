"""A task tabulates the corners of a block of positions, each an offset and a weight, and then sums them.

With channels last a vector holds a corner's channels. Otherwise it holds positions, each a load of its own.
"""

import math

from tvm import te, tirx

from tvm_ops.kernels.grid_sample.taps import AxisTaps, weighted
from tvm_ops.kernels.stages.axes import At, Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, only_if, with_producers
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.tiling import in_one_row
from tvm_ops.machine.table import Machine
from tvm_ops.problem.grid_sample import TAPS, GridSample
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import ceil_div, divides, smaller
from tvm_ops.schedules.grid_sample import schedule_grid_sample

_BLOCK = 128  # positions. The tables of their eight corners fill a third of L1.


def grid_sample(problem: GridSample, machine: Machine, knobs: Knobs) -> list[Launch]:
    x, grid, y = (View.of(in_one_row(each)) for each in (*problem.inputs, *problem.outputs))
    positions, planar = math.prod(problem.out), problem.layout == "NCDHW" or problem.channels == 1
    task = Task(item=problem.batch, block=ceil_div(positions, _BLOCK))
    first = task.block * _BLOCK

    def coordinate(at: At) -> Expr:
        position = first + at.position
        return grid.read([task.item, at.axis, 0, 0, position], "float32", position < index(positions))

    coordinates = stage("coordinates", {"axis": problem.rank, "position": _BLOCK}, coordinate)
    step = 1 if planar else problem.channels
    taps = {
        f"tap_{'dhw'[axis]}": AxisTaps(problem, coordinates, axis, step * math.prod(problem.size[axis + 1 :]))
        for axis in range(3 - problem.rank, 3)
    }
    corners = dict.fromkeys(taps, TAPS[problem.mode])
    table = corners | {"position": _BLOCK}
    offsets = stage("offsets", table, lambda at: sum(taps[tap].offsets(at, tap=at[tap]) for tap in taps))
    weights = stage(
        "weights", table, lambda at: math.prod(taps[tap].weights(at, tap=at[tap]) for tap in taps)
    )

    along, rows = (_BLOCK, problem.channels) if planar else (problem.channels, _BLOCK)
    lanes = smaller(along, machine.lanes(4))

    def channel_and_position(at: At) -> tuple[Expr, Expr]:
        return (at.row, at.vector * lanes + at.lane)[:: 1 if planar else -1]

    def has_channel(channel: Expr) -> Expr:
        return divides(lanes, along) or channel < index(problem.channels)

    def term(at: At) -> Expr:
        channel, position = channel_and_position(at)
        start = x.strided.offset([task.item, channel, 0, 0, 0], index)
        value, weight = x.holder(start + offsets(at, position=position)), weights(at, position=position)
        if (live := has_channel(channel)) is not True:
            value = te.if_then_else(live, value, tirx.const(0, "float32"))
        return weighted(value, weight) if problem.padding == "zeros" else value * weight

    sums = stage("sums", {"row": rows, "vector": ceil_div(along, lanes), "lane": lanes}, term, corners)

    def result(at: At) -> Expr:
        channel, position = channel_and_position(at)
        needed = first + channel_and_position(at.moved(lane=0))[1] < index(positions)
        live = first + position < index(positions) if planar else has_channel(channel)
        return only_if(
            with_producers(needed), y.write([task.item, channel, 0, 0, first + position], sums(at), live)
        )

    launch = Launch(task, stage("result", sums.axes, result))
    by_axis = [each for axis in taps.values() for each in (axis.places, axis.offsets, axis.weights)]
    schedule_grid_sample(launch, [coordinates, *by_axis, offsets, weights], sums, machine.lanes(4))
    return [launch]
