"""Normalisation and its gradient: one pass that sums, a few small tables, and one pass that writes."""

import functools
import operator
from collections.abc import Callable

from tvm import tirx

from tvm_ops.kernels.normalize.cells import WIDE, Cell, ChannelSums, each_cell
from tvm_ops.kernels.normalize.tiling import Rows
from tvm_ops.kernels.stages.axes import At, Stage, Task, chosen, memory, stage, unflatten_unsigned
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, index, lowered, outgrows, put
from tvm_ops.kernels.stages.views import flat
from tvm_ops.machine.table import Machine
from tvm_ops.problem.normalize import Normalize
from tvm_ops.problem.plan import Knobs
from tvm_ops.schedules.normalize import schedule_normalize

PerChannel = Callable[[Expr, Expr], Expr]  # of an item and a channel


def normalize(problem: Normalize, machine: Machine, knobs: Knobs) -> list[Launch]:
    streamed = bool(knobs["streamed"]) and outgrows(problem.x.nbytes, machine.streamed_bytes)
    schedule_normalize(stages := NormalizeStages(problem, Rows(problem, machine, knobs), streamed))
    return stages.launches


class NormalizeStages:
    """The last of the `launches` writes. y may be x, since x's cell is read last by the store to y's."""

    sums: ChannelSums | None = None

    def __init__(self, problem: Normalize, rows: Rows, streamed: Expr) -> None:
        self.problem, self.rows, self.streamed = problem, rows, streamed
        self.operands = {operand.name: flat(operand) for operand in (*problem.inputs, *problem.outputs)}
        self.members = 1 if problem.groups == problem.channels else problem.channels // problem.groups
        self.per_item = problem.items == problem.batch
        self.pooled_items = 1 if self.per_item else problem.batch
        self.count = index(self.pooled_items * self.members * problem.positions).astype(WIDE)
        self.groups = {"set": problem.items, "group": problem.groups}
        self.zero = tirx.const(0, problem.dtype)
        self.launches: list[Launch] = []
        self._tables: dict[str, Stage] = {}
        self.launches.append(each_cell(rows, self._backward() if problem.backward else self._forward()))

    def _group(self, item: Expr, channel: Expr) -> At:
        group = unflatten_unsigned(index(channel), (self.problem.channels, self.members))[0]
        return At(set=item if self.per_item else 0, group=channel if self.members == 1 else group)

    def _moment(self, name: str, group: At) -> Expr:
        return self.operands[name](offset=group.set * lowered(self.problem.groups) + group.group)

    def _inverse(self, item: Expr, channel: Expr, of: str = "") -> Expr:
        variance = self._moment(f"{of}variance", self._group(item, channel)).astype(WIDE)
        return tirx.const(1, WIDE) / tirx.sqrt(variance + tirx.const(self.problem.eps, WIDE))

    def _tabulate(self, *earlier: Stage, **values: PerChannel) -> None:
        """Lays each value out like a row of x, so that a vector reads it with one load."""
        rows = self.rows
        axes = {"item": self.problem.batch, "plane": rows.planes, "column": 1 if rows.planar else rows.width}
        self._tables |= {name: memory(name, axes, self.problem.dtype) for name in values}

        def write(at: At) -> Expr:
            channel = (
                at.plane
                if rows.planar
                else at.column
                if rows.copies == 1
                else unflatten_unsigned(at.column, (rows.copies, self.problem.channels))[1]
            )
            puts = (
                put(self._tables[name](at), value(at.item, channel).astype(self.problem.dtype))
                for name, value in values.items()
            )
            return functools.reduce(operator.add, puts)

        self.launches.append(Launch(Task(), *earlier, stage("tables", axes, write)))

    def _table(self, name: str, cell: Cell) -> Expr:
        return self._tables[name](cell.at, column=0 if self.rows.planar else cell.at.column)

    def _sum(self, term: Callable[[Cell, Expr], Expr]) -> Stage:
        """By item, which and channel."""
        self.sums = ChannelSums(self.rows, term)
        self.launches += [self.sums.summing, self.sums.merging]
        return self.sums.totals

    def _group_sums(self, term: Callable[[At], Expr]) -> Stage:
        def total(at: At) -> Expr:
            return term(at.moved(item=at.set + at.item, channel=at.group * lowered(self.members) + at.member))

        return stage(
            "groups", self.groups | {"which": 2}, total, {"item": self.pooled_items, "member": self.members}
        )

    def _moments(self) -> Stage:
        problem, x, around_pivot = self.problem, self.operands["x"], self.problem.dtype == WIDE

        def pivot(group: At) -> Expr:
            """float64 has no wider type to be summed in, so its sums are taken around one of its values."""
            channel = group.group * lowered(self.members * (problem.positions if self.rows.planar else 1))
            return x(offset=group.set * lowered(problem.channels * problem.positions) + channel)

        def power(cell: Cell, which: Expr) -> Expr:
            value = cell.read(x) - self._table("pivots", cell) if around_pivot else cell.read(x).astype(WIDE)
            return chosen(which, [value, value * value])

        if around_pivot:
            self._tabulate(pivots=lambda *at: pivot(self._group(*at)))
        sums = self._group_sums(self._sum(power))

        def write(at: At) -> Expr:
            first, second = (sums(at, which=which) / self.count for which in (0, 1))
            mean, variance = first + pivot(at) if around_pivot else first, tirx.abs(second - first * first)
            return put(self._moment("mean", at), mean.astype(problem.dtype)) + put(
                self._moment("variance", at), variance.astype(problem.dtype)
            )

        return stage("moments", self.groups, write)

    def _affine(self, of: str = "") -> dict[str, PerChannel]:
        """`of` starts the names of the operands and of the tables."""
        gamma, beta = self.operands[f"{of}gamma"], self.operands[f"{of}beta"]

        def factor(item: Expr, channel: Expr) -> Expr:
            return gamma(offset=channel).astype(WIDE) * self._inverse(item, channel, of)

        return {
            f"{of}centre": lambda item, channel: self._moment(f"{of}mean", self._group(item, channel)),
            f"{of}factor": factor,
            f"{of}shift": lambda _, channel: beta(offset=channel),
        }

    def _centred(self, cell: Cell) -> Expr:
        return cell.read(self.operands["x"]) - self._table("centre", cell)

    def _normalised(self, cell: Cell) -> Expr:
        return self._centred(cell) * self._table("factor", cell) + self._table("shift", cell)

    def _residual(self, cell: Cell) -> Expr:
        value = cell.read(self.operands["residual"])
        if not self.problem.normalizes_residual:
            return value
        centre, factor, shift = (
            self._table(f"residual_{name}", cell) for name in ("centre", "factor", "shift")
        )
        return (value - centre) * factor + shift

    def _leaked(self, value: Expr) -> Expr:
        return value * tirx.const(self.problem.slope, self.problem.dtype) if self.problem.slope else self.zero

    def _write(self, name: str, cell: Cell, value: Expr) -> Expr:
        return put(self.operands[name](offset=cell.offset), value, cell.live, self.streamed)

    def _forward(self) -> Callable[[Cell], Expr]:
        problem, operands, tables = self.problem, self.operands, self._affine()
        if problem.normalizes_residual:
            tables |= self._affine("residual_")
        if problem.learnt_slopes:
            tables["leak"] = lambda _, channel: operands["slopes"](offset=channel)
        self._tabulate(*([] if problem.given else [self._moments()]), **tables)

        def result(cell: Cell) -> Expr:
            value = self._normalised(cell)
            if problem.residual == "before":
                value += self._residual(cell)
            if (
                problem.learnt_slopes or problem.slope is not None
            ):  # selecting on "below zero" lets NaN through
                leaked = value * self._table("leak", cell) if problem.learnt_slopes else self._leaked(value)
                value = tirx.Select(value < self.zero, leaked, value)
            if problem.residual == "after":
                value += self._residual(cell)
            return self._write("y", cell, value)

        return result

    def _backward(self) -> Callable[[Cell], Expr]:
        problem, operands = self.problem, self.operands
        self._tabulate(**self._affine())

        def gated(cell: Cell) -> Expr:
            grad = cell.read(operands["grad_y"])
            if problem.slope is None:
                return grad
            activated = cell.read(operands["y"]) if problem.gated_by_y else self._normalised(cell)
            return tirx.Select(activated <= self.zero, self._leaked(grad), grad)

        totals = self._sum(
            lambda cell, which: chosen(which, [gated(cell), gated(cell) * self._centred(cell)])
        )
        channels = {"channel": problem.channels}
        affine = stage(
            "affine",
            channels | {"which": 2},
            lambda at: (
                totals(at) * chosen(at.which, [tirx.const(1, WIDE), self._inverse(at.item, at.channel)])
            ),
            {"item": problem.batch},
        )

        def write_affine(at: At) -> Expr:
            beta, gamma = (
                put(operands[name](offset=at.channel), affine(at, which=which).astype(problem.dtype))
                for which, name in enumerate(("grad_beta", "grad_gamma"))
            )
            return beta + gamma

        sums = self._group_sums(lambda at: totals(at) * operands["gamma"](offset=at.channel).astype(WIDE))

        def through_moment(which: int, item: Expr, channel: Expr) -> Expr:
            inverse = self._inverse(item, channel)
            share = sums(self._group(item, channel), which=which) / self.count * inverse
            return share * inverse * inverse if which else share

        self._tabulate(
            stage("affine_result", channels, write_affine),
            through_mean=functools.partial(through_moment, 0),
            through_variance=functools.partial(through_moment, 1),
        )

        def result(cell: Cell) -> Expr:
            value = gated(cell) * self._table("factor", cell)
            if not problem.given:
                value -= self._table("through_variance", cell) * self._centred(cell) + self._table(
                    "through_mean", cell
                )
            written = self._write("grad_x", cell, value)
            return (
                written + self._write("grad_residual", cell, gated(cell)) if problem.gated_by_y else written
            )

        return result
