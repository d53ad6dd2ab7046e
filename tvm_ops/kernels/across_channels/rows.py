"""Layer normalisation with vectors along the channels, where those lie last and fill some."""

from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.across_channels.tiling import task_rows
from tvm_ops.kernels.stages.axes import At, Stage, Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, only_if, put
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.across_channels import LayerNorm
from tvm_ops.problem.sizes import ceil_div, divides
from tvm_ops.schedules.across_channels import schedule_rows


def layer_norm_of_rows(problem: LayerNorm, machine: Machine) -> list[Launch]:
    """Each sum leaves a vector for each position. Those are then transposed, and added across positions."""
    (x, gamma, beta), y = map(flat, problem.inputs), flat(*problem.outputs)
    lanes, rows, channels = machine.lanes(4), task_rows(problem, machine), problem.channels
    positions, count = problem.batch * problem.positions, index(channels).astype("float32")
    zero, one, eps = (tirx.const(value, "float32") for value in (0, 1, problem.eps))
    task, partial_sums, totals = Task(block=ceil_div(positions, rows)), [], []

    def position(at: At) -> Expr:
        return task.block * rows + at.row

    def distance(at: At, channel: Expr) -> Expr:
        """From the first channel, which keeps the digits that a large mean would take."""
        first = te.min(position(at), index(positions - 1)) * index(channels)
        return operated("sub", x(offset=first + channel), x(offset=first))

    def summed(name: str, term: Callable[[At, Expr], Expr]) -> Stage:
        def masked(at: At) -> Expr:
            channel = at.vector * lanes + at.lane
            value = term(at, channel)
            return value if divides(lanes, channels) else te.if_then_else(channel < channels, value, zero)

        vectors = {"vector": ceil_div(channels, lanes)}
        partial_sums.append(parts := stage(f"{name}_parts", {"row": rows, "lane": lanes}, masked, vectors))
        totals.append(stage(name, {"row": rows}, parts, {"lane": lanes}))
        return totals[-1]

    total = summed("total", distance)
    mean = stage("mean", {"row": rows}, lambda at: total(at) / count)

    def centred(at: At, channel: Expr) -> Expr:
        return operated("sub", distance(at, channel), mean(at))

    squares = summed("squares", lambda at, channel: centred(at, channel) * centred(at, channel))
    factor = stage("factor", {"row": rows}, lambda at: one / tirx.sqrt(squares(at) / count + eps))

    def scaled(at: At) -> Expr:
        value = centred(at, at.channel) * factor(at) * gamma(offset=at.channel) + beta(offset=at.channel)
        cell = y(offset=position(at) * index(channels) + at.channel)
        return only_if(position(at) < index(positions), put(cell, value))

    launch = Launch(task, stage("result", {"row": rows, "channel": channels}, scaled))
    schedule_rows(launch, partial_sums, totals, (mean, factor), lanes)
    return [launch]
