"""A copy from one layout to another."""

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, put
from tvm_ops.kernels.stages.views import View
from tvm_ops.problem.channelwise import Reorder
from tvm_ops.problem.sizes import capped, ceil_div, is_open


def copy_launch(problem: Reorder, channels: range, run: int, task_positions: int, register: int) -> Launch:
    """A task copies one `run` of the channels at that many positions, a register of positions at a time.

    The last of those overlaps the one before it, so that none has an edge to test for; both write the same
    values there. An open size that is shorter than one register takes the stage "short".
    """
    x, y = View.of(problem.x), View.of(problem.outputs[0])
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
    return Launch(task, stage("result", axes, overlapping), *shorter)
