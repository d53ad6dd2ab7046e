"""Normalisation and its gradient: one pass that sums, a few small tables, and one pass that writes."""

from collections.abc import Callable

from tvm import te, tirx

from tvm_ops.kernels.normalize.cells import Cell, column_sums, each_cell
from tvm_ops.kernels.normalize.tiling import Rows
from tvm_ops.kernels.stages.markers import Expr, Tensor, index, over, put, stage
from tvm_ops.kernels.stages.views import flat
from tvm_ops.problem.normalize import Normalize

WIDE = "float64"  # of all sums, so that a variance survives a large mean
PerChannel = Callable[[Expr, Expr], Expr]  # of an item and a channel


class _Stages:
    def __init__(self, problem: Normalize, rows: Rows, stream: bool) -> None:
        self.problem, self.rows, self.stream = problem, rows, stream
        self.operands = {operand.name: flat(operand) for operand in (*problem.inputs, *problem.outputs)}
        self.planar = problem.layout == "NCDHW"
        self.group_size = problem.channels // problem.groups
        self.pooled_items = problem.batch // problem.items
        self.count = tirx.const(self.pooled_items * self.group_size * problem.positions, WIDE)
        self.statistics = problem.items * problem.groups
        self.zero = tirx.const(0, problem.dtype)

    def group_of(self, item: Expr, channel: Expr) -> Expr:
        return item // self.pooled_items * self.problem.groups + channel // self.group_size

    def table(self, name: str, value: PerChannel) -> Callable[[Cell], Expr]:
        """`value` laid out like a row of x, so that a vector reads it with one load."""
        channels, dtype = self.problem.channels, self.problem.dtype
        if self.planar:
            planes = stage(
                name, (self.rows.planes,), lambda p: value(p // channels, p % channels).astype(dtype)
            )
            return lambda cell: planes[cell.plane]
        shape = (self.rows.planes, self.rows.width)
        columns = stage(name, shape, lambda item, column: value(item, column % channels).astype(dtype))
        return lambda cell: columns[cell.plane, cell.column]

    def channel_sums(self, term: Callable[[Cell, Expr], Expr]) -> Tensor:
        """[item, channel, which] for two terms."""
        columns, channels = column_sums(self.rows, 2, term, WIDE), self.problem.channels
        copy = over(self.rows.width if self.planar else self.rows.width // channels, "copy")

        def total(item: Expr, channel: Expr, which: Expr) -> Expr:
            plane, column = (
                (item * channels + channel, copy) if self.planar else (item, copy * channels + channel)
            )
            return te.sum(columns[plane, which, column], axis=copy)

        return stage("channels", (self.problem.batch, channels, 2), total)

    def group_sums(self, term: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
        """[group, which] of term(item, channel, which)."""
        groups, item, member = self.problem.groups, over(self.pooled_items, "item"), over(self.group_size)

        def total(group: Expr, which: Expr) -> Expr:
            value = term(group // groups + item, group % groups * self.group_size + member, which)
            return te.sum(value, axis=[item, member])

        return stage("groups", (self.statistics, 2), total)

    def moments(self) -> tuple[Tensor, Tensor]:
        problem, x = self.problem, self.operands["x"]

        def pivot(group: Expr) -> Expr:
            """float64 has no wider type to be summed in, so its sums are taken around one of its values."""
            channel = group % problem.groups * self.group_size * (problem.positions if self.planar else 1)
            first = x[group // problem.groups * problem.channels * problem.positions + channel]
            return first if problem.dtype == WIDE else tirx.const(0, WIDE)

        pivots = self.table("pivots", lambda *at: pivot(self.group_of(*at)))

        def power(cell: Cell, which: Expr) -> Expr:
            value = cell.read(x) - pivots(cell) if problem.dtype == WIDE else cell.read(x).astype(WIDE)
            return tirx.Select(which == 0, value, value * value)

        by_channel = self.channel_sums(power)
        sums = self.group_sums(lambda *at: by_channel[at])

        def mean(group: Expr) -> Expr:
            return (sums[group, 0] / self.count + pivot(group)).astype(problem.dtype)

        def variance(group: Expr) -> Expr:
            first, second = (sums[group, which] / self.count for which in (0, 1))
            return tirx.abs(second - first * first).astype(problem.dtype)  # rounding may leave it below zero

        return stage("means", (self.statistics,), mean), stage("variances", (self.statistics,), variance)

    def prepare(self, mean: Tensor, variance: Tensor) -> None:
        gamma, beta, eps = self.operands["gamma"], self.operands["beta"], tirx.const(self.problem.eps, WIDE)
        self.inverse = stage(
            "inverse",
            (self.statistics,),
            lambda g: tirx.const(1, WIDE) / tirx.sqrt(variance[g].astype(WIDE) + eps),
        )
        self.centre = self.table("centre", lambda *at: mean[self.group_of(*at)])
        self.scale = self.table(
            "scale", lambda n, c: gamma[c].astype(WIDE) * self.inverse[self.group_of(n, c)]
        )
        self.shift = self.table("shift", lambda n, c: beta[c])

    def centred(self, cell: Cell) -> Expr:
        return cell.read(self.operands["x"]) - self.centre(cell)

    def normalised(self, cell: Cell) -> Expr:
        return self.centred(cell) * self.scale(cell) + self.shift(cell)

    def leaked(self, value: Expr) -> Expr:
        return value * tirx.const(self.problem.slope, self.problem.dtype) if self.problem.slope else self.zero

    def write(self, name: str, cell: Cell, value: Expr) -> Expr:
        return put(self.operands[name][cell.offset], value, cell.live, self.stream)

    def write_all(self, extent: int, **values: Callable[[Expr], Expr]) -> Tensor:
        def body(at: Expr) -> Expr:
            first, second = (put(self.operands[name][at], value(at)) for name, value in values.items())
            return first + second

        return stage("small_results", (extent,), body)

    def forward(self) -> list[Tensor]:
        problem, operands, results = self.problem, self.operands, []
        if problem.given:
            self.prepare(operands["mean"], operands["variance"])
        else:
            mean, variance = self.moments()
            self.prepare(mean, variance)
            results = [self.write_all(self.statistics, mean=mean, variance=variance)]
        slopes = self.table("leak", lambda n, c: operands["slopes"][c]) if problem.learnt_slopes else None

        def result(cell: Cell) -> Expr:
            value = self.normalised(cell)
            if problem.residual == "before":
                value += cell.read(operands["residual"])
            if slopes or problem.slope is not None:  # selecting on "below zero" lets NaN through
                value = tirx.Select(
                    value < self.zero, value * slopes(cell) if slopes else self.leaked(value), value
                )
            if problem.residual == "after":
                value += cell.read(operands["residual"])
            return self.write("y", cell, value)

        return [*results, each_cell(self.rows, result)]

    def backward(self) -> list[Tensor]:
        problem, operands = self.problem, self.operands
        self.prepare(operands["mean"], operands["variance"])

        def gated(cell: Cell) -> Expr:
            grad = cell.read(operands["grad_y"])
            if problem.slope is None:
                return grad
            bent = cell.read(operands["y"]) if problem.gated_by_y else self.normalised(cell)
            return tirx.Select(bent <= self.zero, self.leaked(grad), grad)

        by_channel = self.channel_sums(
            lambda cell, which: tirx.Select(which == 0, gated(cell), gated(cell) * self.centred(cell))
        )
        item = over(problem.batch, "item")

        def over_batch(channel: Expr, which: Expr) -> Expr:
            factor = tirx.Select(which == 0, tirx.const(1, WIDE), self.inverse[self.group_of(item, channel)])
            return te.sum(by_channel[item, channel, which] * factor, axis=item)

        affine = stage("affine", (problem.channels, 2), over_batch)
        sums = self.group_sums(
            lambda n, c, which: by_channel[n, c, which] * operands["gamma"][c].astype(WIDE)
        )

        def through_moment(which: int, item: Expr, channel: Expr) -> Expr:
            inverse = self.inverse[self.group_of(item, channel)]
            share = sums[self.group_of(item, channel), index(which)] / self.count * inverse
            return share * inverse * inverse if which else share

        through_mean = self.table("through_mean", lambda *at: through_moment(0, *at))
        through_variance = self.table("through_variance", lambda *at: through_moment(1, *at))

        def result(cell: Cell) -> Expr:
            value = gated(cell) * self.scale(cell)
            if not problem.given:
                value -= through_variance(cell) * self.centred(cell) + through_mean(cell)
            written = self.write("grad_x", cell, value)
            return written + self.write("grad_residual", cell, gated(cell)) if problem.gated_by_y else written

        small = self.write_all(
            problem.channels,
            grad_gamma=lambda c: affine[c, 1].astype(problem.dtype),
            grad_beta=lambda c: affine[c, 0].astype(problem.dtype),
        )
        return [small, each_cell(self.rows, result)]


def normalize(problem: Normalize, rows: Rows, stream: bool) -> tuple[list[Tensor], list[Tensor]]:
    """The operands and the result stages. y may be x, since x's cell is read last by the store to y's."""
    stages = _Stages(problem, rows, stream)
    return list(stages.operands.values()), stages.backward() if problem.backward else stages.forward()
