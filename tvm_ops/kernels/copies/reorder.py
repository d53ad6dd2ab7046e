"""A copy from one layout to another."""

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, put
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.fitting import item_bytes
from tvm_ops.kernels.tiled.tiling import in_one_row
from tvm_ops.machine.table import Machine
from tvm_ops.problem.base import CHANNEL_BLOCKS
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.sizes import capped, ceil_div, is_open
from tvm_ops.schedules.reorder import schedule_reorder


def reorder(problem: Reorder, machine: Machine, knobs: Knobs) -> list[Launch]:
    """A tile is a cache line or two of channels by a run of positions, transposed in registers."""
    run = min(CHANNEL_BLOCKS.get(each, knobs["channels"]) for each in (problem.layout, problem.out_layout))
    bulk, register = problem.channels // run * run, machine.lanes(item_bytes(problem.x))
    return [
        _copy(problem, channels, min(run, len(channels)), knobs["positions"], register)
        for channels in (range(bulk), range(bulk, problem.channels))
        if channels
    ]


def _copy(problem: Reorder, channels: range, run: int, task_positions: int, register: int) -> Launch:
    """A task copies one `run` of the channels at that many positions, a register of positions at a time.

    The last of those overlaps the one before it, so that none has an edge to test for; both write the same
    values there. An open size that is shorter than one register takes the stage "short".
    """
    x, y = View.of(in_one_row(problem.x)), View.of(in_one_row(problem.outputs[0]))
    step, positions = capped(register, problem.positions), index(problem.positions)
    steps = capped(ceil_div(task_positions, step), ceil_div(problem.positions, step))
    task = Task(item=problem.batch, tile=ceil_div(problem.positions, steps * step), run=len(channels) // run)

    def copy(at: At, position: Expr) -> Expr:
        cell = (task.item, channels.start + task.run * run + at.channel, 0, 0, position)
        return (
            put(y.cell(cell), x.cell(cell)) if x.dtype == y.dtype else y.write(cell, x.read(cell, "float32"))
        )

    def overlapping(at: At) -> Expr:
        first = (task.tile * steps + at.step) * step
        return only_if(
            all_of(first < positions, positions >= step),
            copy(at, tirx.min(first, positions - step) + at.position),
        )

    def short(at: At) -> Expr:
        return only_if(all_of(at.position < positions, positions < step), copy(at, at.position))

    cells = {"step": steps, "position": step}
    axes = {"channel": run} | cells if problem.out_layout == "NCDHW" else cells | {"channel": run}
    shorter = (
        [stage("short", {"position": step, "channel": run}, short)] if is_open(problem.positions) else []
    )
    launch = Launch(task, stage("result", axes, overlapping), *shorter)
    schedule_reorder(launch, [problem.layout, problem.out_layout].count("NCDHW") == 1, register)
    return launch
