"""The mean and variance of a convolution's result, gathered as it is stored."""

import functools
import math
import operator
from collections.abc import Sequence

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Stage, Task, chosen, memory, stage
from tvm_ops.kernels.stages.elementary import Shared, expanded
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, put
from tvm_ops.kernels.stages.status import report, report_non_finite
from tvm_ops.kernels.stages.views import flat
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import Extent, round_up
from tvm_ops.problem.status import FLAT_BELOW, Status

WIDE = "float64"  # so that a variance survives a large mean


@expanded
def _squared(_: Shared, value: Expr) -> Expr:
    return value * value


class Moments:
    """Each block of an item has sums of its own, which a last launch adds in order.

    A task adds to those of `count` channels from `first`, up to `end`. `rounded` ones add a few values
    and their squares in float32 first, and report a result that is too flat or large for that, or not finite.
    """

    def __init__(
        self, problem: Conv, blocks: Extent, item: Expr, block: Expr, first: Expr, count: int, end: Expr,
        lanes: int, rounded: bool,
    ) -> None:  # fmt: skip
        self.problem, self.lanes, self._own = problem, lanes, {"item": item, "block": block}
        self._dtype = "float32" if rounded else WIDE
        self._channels = channels = problem.target.shape[1]
        axes = {"item": problem.batch, "block": blocks, "power": 2, "channel": round_up(channels, lanes)}
        self._sums = memory("moments", axes, WIDE)

        def clear(at: At) -> Expr:
            cell = self._sums(at, **self._own, channel=first + at.filter)
            return put(cell, tirx.const(0, WIDE), first + at.filter < end)

        self.cleared = stage("cleared", {"power": 2, "filter": count}, clear)
        task = Task(item=problem.batch)
        self.totals = stage(
            "totals",
            {"power": 2, "channel": axes["channel"]},
            lambda at: self._sums(at, **task),
            {"block": blocks},
        )
        self.launch = Launch(task, self._result(task, rounded))

    def added(self, channel: Expr, sums: Sequence[tuple[Expr, Expr]], valid: Expr) -> Expr:
        """Puts that add a few sums, each with whether it is in the target. Their bias comes in at the end."""
        kept = [
            tirx.Select(inside, value, tirx.const(0, "float32")).astype(self._dtype) for value, inside in sums
        ]
        puts = []
        for power, terms in enumerate((kept, map(_squared, kept))):
            cell = self._sums(self._own, power=power, channel=channel)
            puts.append(put(cell, cell + functools.reduce(operator.add, terms).astype(WIDE), valid))
        return puts[0] + puts[1]

    def _result(self, task: Task, rounded: bool) -> Stage:
        problem, groups = self.problem, self.problem.epilogue.moment_groups
        members = self._channels // groups
        cells = index(math.prod(problem.target.shape[2:])).astype(WIDE)
        biases = flat(problem.inputs[2]) if problem.epilogue.bias_dtype else None

        def share(at: At) -> Expr:
            channel = at.group * members + at.member
            mean, square = (self.totals(power=power, channel=channel) / cells for power in (0, 1))
            bias = biases(offset=channel).astype(WIDE) if biases else tirx.const(0, WIDE)
            return chosen(at.moment, [mean + bias, square + (2 * mean + bias) * bias, square]) / members

        by_group = stage("by_group", {"group": groups, "moment": 3}, share, {"member": members})
        means, variances = map(flat, problem.outputs[1:])

        def write(at: At) -> Expr:
            mean, square, unbiased = (by_group(at, moment=moment) for moment in range(3))
            variance, offset = tirx.abs(square - mean * mean), task.item * groups + at.group
            puts = put(means(offset=offset), mean.astype("float32")) + put(
                variances(offset=offset), variance.astype("float32")
            )
            is_flat = variance < unbiased * tirx.const(FLAT_BELOW, WIDE)
            return puts + report(Status.FLAT, is_flat) + report_non_finite(unbiased) if rounded else puts

        return stage("result", {"group": groups}, write)
