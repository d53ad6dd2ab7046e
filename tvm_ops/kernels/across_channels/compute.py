"""Softmax, layer normalisation and argmax on a Tile."""

import math
from typing import Any

from tvm import te, tirx

from tvm_ops.kernels.across_channels.rows import layer_norm_of_rows
from tvm_ops.kernels.across_channels.tile import Tile
from tvm_ops.kernels.across_channels.tiling import is_by_rows
from tvm_ops.kernels.stages.axes import At, Stage, Task, memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, put
from tvm_ops.kernels.stages.operators import operated
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.across_channels import ArgMax, LayerNorm, Softmax
from tvm_ops.problem.plan import Knobs
from tvm_ops.schedules.across_channels import schedule_merging

# What it makes of NaN is left open. Unlike te.max, it starts from minus infinity.
_LARGEST: Any = te.comm_reducer(lambda a, b: tirx.Max(a, b), lambda dtype: tirx.const(-math.inf, dtype))


def softmax(problem: Softmax, machine: Machine, knobs: Knobs) -> list[Launch]:
    tile = Tile(problem, machine, knobs)
    tile.store((_softmax_gradient if problem.backward else _softmax)(problem, tile))
    return [tile.scheduled()]


def _softmax(problem: Softmax, tile: Tile) -> Stage:
    """NaN reaches all of its position's channels through their sum."""
    x, one = tile.load(problem.x), tirx.const(1, tile.dtype)
    largest = tile.over_channels("largest", x, _LARGEST)
    powers = tile.cells("powers", lambda at: operated("exp", x(at) - largest(at)))
    total = tile.over_channels("total", powers)
    if problem.log:
        log = tile.by_position("log", lambda at: operated("log", total(at)))
        return tile.cells("logs", lambda at: operated("sub", x(at) - largest(at), log(at)))
    share = tile.by_position("share", lambda at: one / total(at))
    return tile.cells("shares", lambda at: powers(at) * share(at))


def _softmax_gradient(problem: Softmax, tile: Tile) -> Stage:
    grad_y, y = map(tile.load, problem.inputs)
    total = tile.over_channels("total", lambda at: grad_y(at) if problem.log else grad_y(at) * y(at))

    def gradient(at: At) -> Expr:
        if problem.log:
            return grad_y(at) - operated("exp", y(at)) * total(at)
        return (grad_y(at) - total(at)) * y(at)

    return tile.cells("gradient", gradient)


def argmax(problem: ArgMax, machine: Machine, knobs: Knobs) -> list[Launch]:
    tile = Tile(problem, machine, knobs)
    x, count = tile.load(problem.x), problem.channels
    largest = tile.over_channels("largest", x, _LARGEST)

    def rank(at: At) -> Expr:
        """NaN ranks first, then the largest values, each in the order of preference."""
        place = (count - 1 - at.channel if problem.last else at.channel).astype("int32")
        lesser = operated("less", x(at), largest(at)).astype("int32")
        return place + (lesser + operated("equal", x(at), x(at)).astype("int32")) * count

    best = tile.over_channels("best", rank, te.min)

    def channel(at: At) -> Expr:
        place = tirx.Select(best(at) < count, best(at), best(at) - count)
        return count - 1 - place if problem.last else place

    tile.store(tile.by_position("channels", channel))
    return [tile.scheduled()]


def _standardised(problem: LayerNorm, tile: Tile, x: Stage) -> tuple[Stage, Stage]:
    """x less its mean, and the factor that gives that a variance of one."""
    if problem.moments and problem.backward:
        mean, factor = map(tile.load_positions, problem.inputs[3:])
        return tile.cells("centred", lambda at: operated("sub", x(at), mean(at))), factor
    share, eps, one = (tirx.const(value, tile.dtype) for value in (1 / problem.channels, problem.eps, 1))
    # Summing the distances from the first channel keeps the digits that a large mean would take.
    total = tile.over_channels("total", lambda at: operated("sub", x(at), x(at, channel=0)))
    centred = tile.cells("centred", lambda at: operated("sub", x(at), x(at, channel=0)) - total(at) * share)
    squares = tile.over_channels("squares", lambda at: centred(at) * centred(at))
    factor = tile.by_position("factor", lambda at: one / tirx.sqrt(squares(at) * share + eps))
    if problem.moments:
        tile.store_positions(problem.outputs[1], lambda at: x(at, channel=0) + total(at) * share)
        tile.store_positions(problem.outputs[2], factor)
    return centred, factor


def layer_norm(problem: LayerNorm, machine: Machine, knobs: Knobs) -> list[Launch]:
    if is_by_rows(problem):
        return layer_norm_of_rows(problem, machine)
    tile = Tile(problem, machine, knobs)
    if problem.backward:
        return _layer_norm_gradient(problem, tile)
    centred, factor = _standardised(problem, tile, tile.load(problem.x))
    gamma, beta = map(flat, problem.inputs[1:])

    def scaled(at: At) -> Expr:
        return centred(at) * factor(at) * gamma(offset=at.channel) + beta(offset=at.channel)

    tile.store(tile.cells("scaled", scaled))
    return [tile.scheduled()]


def _layer_norm_gradient(problem: LayerNorm, tile: Tile) -> list[Launch]:
    """Each tile leaves its part of the vectors' gradients, and a second launch adds those up."""
    grad_y, x = map(tile.load, problem.inputs[:2])
    centred, factor = _standardised(problem, tile, x)
    gamma, share = flat(problem.inputs[2]), tirx.const(1 / problem.channels, tile.dtype)
    zero = tirx.const(0, tile.dtype)
    moments = tile.cells(
        "moments", lambda at: tirx.Select(tile.live(at), grad_y(at) * centred(at) * factor(at), zero)
    )
    # Rounded once. A fused product less its rounded self is not zero, as a lone channel's gradient is.
    weighted = tile.cells("weighted", lambda at: grad_y(at) * gamma(offset=at.channel))
    total = tile.over_channels("grad_total", weighted)
    moment = tile.over_channels("grad_moment", lambda at: moments(at) * gamma(offset=at.channel))

    def gradient(at: At) -> Expr:
        common = (total(at) + centred(at) * factor(at) * moment(at)) * share
        return (weighted(at) - common) * factor(at)

    tile.store(tile.cells("gradient", gradient))
    merging, totals = Task(run=tile.runs), []

    def merged(name: str, terms: Stage, result: Stage, dtype: str) -> Stage:
        sums, members = tile.over_positions(f"{name}_sums", terms), {"member": tile.run}
        parts = memory(f"{name}_parts", merging.grid | tile.task.grid | members, tile.dtype)
        tile.results.append(
            stage(f"{name}_left", sums.axes, lambda at: put(parts(at, **tile.task), sums(at)))
        )
        whole = stage(
            f"{name}_whole", members, lambda at: parts(at, **merging).astype("float64"), tile.task.grid
        )
        totals.append(whole)

        def write(at: At) -> Expr:
            return put(result(offset=tile.channel_of(at.moved(**merging))), whole(at).astype(dtype))

        return stage(f"{name}_result", members, write)

    pairs = zip(problem.outputs[1:], (moments, grad_y), strict=True)
    adding = Launch(merging, *(merged(each.name, terms, flat(each), each.dtype) for each, terms in pairs))
    schedule_merging(adding, totals)
    return [tile.scheduled(), adding]
