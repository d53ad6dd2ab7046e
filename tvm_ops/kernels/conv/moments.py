"""The mean and variance of a convolution's result, gathered as it is stored."""

import functools
import math
import operator
from collections.abc import Sequence

from tvm import te, tirx

from tvm_ops.kernels.stages.axes import At, Stage, Task, chosen, memory, stage
from tvm_ops.kernels.stages.elementary import Shared, expanded
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.magnitudes import is_not_finite
from tvm_ops.kernels.stages.markers import Expr, index, lowered, put, quotient
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import Extent, ceil_div, opaque, round_up

WIDE = "float64"  # so that a variance survives a large mean
# A variance over this share of the mean square keeps four digits after float32's and Winograd's rounding.
_FLAT_BELOW = 1e-3


@expanded
def _squared(_: Shared, value: Expr) -> Expr:
    return value * value


class Moments:
    """Each block of an item has sums of its own, which a last launch adds in order.

    A task adds to those of `count` channels from `first`, up to `end`. It adds a few values and their squares
    in float32 first. A result that is too flat or too large for that is read `again`, once it is final.
    """

    def __init__(
        self, problem: Conv, blocks: Extent, item: Expr, block: Expr, first: Expr, count: Extent, end: Expr,
        lanes: int,
    ) -> None:  # fmt: skip
        self.problem, self.lanes, self._own = problem, lanes, {"item": item, "block": block}
        channels, groups = problem.target.shape[1], problem.epilogue.moment_groups
        axes = {"item": problem.batch, "block": blocks, "power": 2, "channel": round_up(channels, lanes)}
        self._sums = memory("moments", axes, WIDE)

        def clear(at: At) -> Expr:
            cell = self._sums(at, **self._own, channel=first + at.filter)
            return put(cell, tirx.const(0, WIDE), first + at.filter < lowered(end))

        self.cleared = stage("cleared", {"power": 2, "filter": count}, clear)

        # The later launches know none of the counts, so that kernels share them.
        known = (channels, groups, channels // groups, math.prod(problem.target.shape[2:]))
        *counts, items, blocks, vectors = opaque(*known, problem.batch, blocks, ceil_div(channels, lanes))
        self._channels, self._groups, self._members, self._cells = counts
        task, own = Task(item=items), {"power": 2, "channel": vectors * lanes}
        sums = memory(self._sums.name, {"item": items, "block": blocks} | own, WIDE)
        self.totals = stage("totals", own, lambda at: sums(at, **task), {"block": blocks})
        self.launch = Launch(task, self._result(task, self.totals), unless=Finding.ALL_TERMS.holds)
        self.again = self._from_target(Task(item=items))

    def _from_target(self, task: Task) -> Launch:
        """Sums the distances from a group's first value, so that a constant has no variance at all."""
        channels, members = lowered(self._channels), lowered(self._members)
        axes = task.grid | {"cell": self._cells, "channel": self._channels}
        target = memory(self.problem.target.name, axes, "float32")
        zero = tirx.const(0, WIDE)

        def value(cell: Expr, channel: Expr) -> Expr:
            stored = target(task, cell=cell, channel=channel).astype(WIDE)
            return te.if_then_else(channel < channels, stored, zero)

        def first(at: At) -> Expr:
            found = value(0, quotient(at.channel, members) * members)
            return tirx.Select(is_not_finite(found), zero, found)

        def distance(at: At) -> Expr:
            found = value(at.cell, at.channel) - firsts(at)
            return chosen(at.power, [found, _squared(found)])

        firsts = stage("firsts", {"channel": self.totals.axes["channel"]}, first)
        self.stored_totals = stage("totals", self.totals.axes, distance, {"cell": self._cells})
        is_due = tirx.Or(Finding.ALL_TERMS.holds, Finding.MOMENTS.holds)
        return Launch(task, self._result(task, self.stored_totals, firsts), when=is_due)

    def added(self, channel: Expr, sums: Sequence[tuple[Expr, Expr]], valid: Expr) -> Expr:
        """Puts that add a few sums, each with whether it is in the target. Their bias comes in at the end."""
        kept = [tirx.Select(inside, value, tirx.const(0, "float32")) for value, inside in sums]
        puts = []
        for power, terms in enumerate((kept, map(_squared, kept))):
            cell = self._sums(self._own, power=power, channel=channel)
            puts.append(put(cell, cell + functools.reduce(operator.add, terms).astype(WIDE), valid))
        return puts[0] + puts[1]

    def squares(self, channel: Expr) -> Expr:
        """What the task has added so far."""
        return self._sums(self._own, power=1, channel=channel)

    def _result(self, task: Task, totals: Stage, firsts: Stage | None = None) -> Stage:
        """With `firsts`, the totals are of the stored result less those."""
        groups, members, cells = (
            {"group": self._groups},
            index(self._members),
            index(self._cells).astype(WIDE),
        )
        is_biased = not firsts and self.problem.epilogue.bias_dtype
        biases = memory("bias", {"channel": self._channels}, "float32") if is_biased else None

        def share(at: At) -> Expr:
            channel = at.group * members + at.member
            mean, square = (totals(power=power, channel=channel) / cells for power in (0, 1))
            bias = biases(channel=channel).astype(WIDE) if biases else tirx.const(0, WIDE)
            return chosen(
                at.moment, [mean + bias, square + (2 * mean + bias) * bias, square]
            ) / members.astype(WIDE)

        by_group = stage("by_group", groups | {"moment": 3}, share, {"member": self._members})
        means, variances = (memory(name, task.grid | groups, "float32") for name in ("mean", "variance"))

        def write(at: At) -> Expr:
            mean, square, unbiased = (by_group(at, moment=moment) for moment in range(3))
            variance = tirx.abs(square - mean * mean)
            mean = mean + firsts(channel=at.group * members) if firsts else mean
            puts = put(means(at, **task), mean.astype("float32")) + put(
                variances(at, **task), variance.astype("float32")
            )
            if firsts:
                return puts
            is_flat = variance < unbiased * tirx.const(_FLAT_BELOW, WIDE)
            return puts + Finding.ALL_TERMS.note(is_flat) + Finding.MOMENTS.note_unless_finite(unbiased)

        return stage("result", groups, write)
