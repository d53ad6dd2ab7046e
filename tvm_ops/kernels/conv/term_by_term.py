"""Launches that sum by the definition, in a call where a non-finite value has met a zero that is no term.

Fast kernels let zeros stand for padding and for the rest of a last block. These run after them, and only
then, so they are written to compile quickly.
"""

import functools

from tvm import tirx

from tvm_ops.kernels.conv.geometry import geometry_of
from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.stages.axes import At, Task, each, stage
from tvm_ops.kernels.stages.findings import Finding
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, at_most, lowered, only_if, put, with_producers
from tvm_ops.kernels.stages.views import View, encode, flat
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import Machine, lanes_for
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.sizes import capped, ceil_div, usual

_ROWS = 4  # channels whose sums are in flight together


class Borders:
    """The results whose windows reach into the padding, one at a time."""

    def __init__(self, operands: GatherOperands) -> None:
        self.operands, geometry = operands, operands.geometry
        self._sweeps = geometry.sweeps[1:]
        depth, height, width = (sweep.target for sweep in self._sweeps)
        self.task = Task(item=geometry.sweeps[0].target, cell_d=depth, cell_h=height)
        axes = {"cell_w": width, "group": geometry.groups, "filter": geometry.target_channels}
        over = each("tap", [sweep.taps for sweep in self._sweeps]) | {"channel": geometry.source_channels}
        self.sums = stage("sums", axes, self._term, over)
        self.result = stage("result", axes, self._result)
        self.launch = Launch(self.task, self.result, when=Finding.SOME_TERMS.holds)

    def _cells(self, at: At) -> list[Expr]:
        return [self.task.cell_d, self.task.cell_h, at.cell_w]

    def _term(self, at: At) -> Expr:
        operands, geometry = self.operands, self.operands.geometry
        steps = list(zip(self._sweeps, self._cells(at), at.each("tap"), strict=True))
        cells = [sweep.source_cell(cell, tap) for sweep, cell, tap in steps]
        needed = [test for sweep, cell, tap in steps for test in sweep.has_tap(cell % sweep.phases, tap)]
        needed.append(operands.source.inside((self.task.item, 0, *cells)))
        word = Word(1, operands.problem.sum_dtype)
        channel = at.group * lowered(geometry.source_channels) + at.channel
        taps = [sweep.tap(cell % sweep.phases, tap) for sweep, cell, tap in steps]
        weight = operands.read_weight(word, at.group, at.channel, at.filter, taps)
        return only_if(
            all_of(*needed), operands.source.read((self.task.item, channel, *cells), word.part) * weight
        )

    def _result(self, at: At) -> Expr:
        outside = []
        for sweep, cell in zip(self._sweeps, self._cells(at), strict=True):
            low, high = (cell // sweep.phases * sweep.step + extreme for extreme in sweep.extremes)
            outside += [low < 0, high >= lowered(sweep.source)] if sweep.padded else []
        channel = at.group * lowered(self.operands.geometry.target_channels) + at.filter
        place = (self.task.item, channel, *self._cells(at))
        written = self.operands.finish(self.sums(at), place, True, may_stream=False)
        return only_if(with_producers(functools.reduce(tirx.Or, outside)), written)


class WholeGradient:
    """A weight gradient, in float64. A task has one tap, a few channels and a vector of filters."""

    def __init__(self, problem: Conv, machine: Machine) -> None:
        self.problem, self.geometry = problem, (geometry := geometry_of(problem))
        self._x, self._y = View.of(problem.x, geometry.x), View.of(problem.y, geometry.y)
        self._filters = geometry.groups * geometry.filters
        self._lanes = lanes_for(usual(self._filters), machine.lanes(8))
        self._rows = capped(_ROWS if geometry.groups == 1 else 1, geometry.channels)
        self.task = Task(
            vector=ceil_div(self._filters, self._lanes),
            row_tile=ceil_div(geometry.channels, self._rows),
            **each("tap", geometry.kernel),
        )
        tile = {"row": self._rows, "lane": self._lanes}
        self.sums = stage("sums", tile, self._term, each("position", [axis.out for axis in geometry.axes]))
        self.result = stage("result", tile, self._result)
        self.launch = Launch(self.task, self.result, when=Finding.SOME_TERMS.holds)

    def _indices(self, at: At) -> tuple[Expr, Expr, Expr]:
        """The group, the channel in it, and the filter among all."""
        filter_ = self.task.vector * self._lanes + at.lane
        group = filter_ // self.geometry.filters if self.geometry.groups != 1 else 0
        return group, self.task.row_tile * self._rows + at.row, filter_

    def _term(self, at: At) -> Expr:
        geometry, (group, channel, filter_) = self.geometry, self._indices(at)
        channel = at_most(channel, geometry.channels - 1, self.task.grid["row_tile"] * self._rows - 1)
        n, *positions = at.each("position")
        steps = zip(geometry.sweeps[1:], positions, self.task.each("tap"), strict=True)
        cells = [sweep.source_cell(position, tap) for sweep, position, tap in steps]
        exists = filter_ < lowered(self._filters)
        place = (n, group * lowered(geometry.channels) + channel, *cells)
        x = self._x.read(place, "float64", exists if geometry.groups != 1 else True)
        y = self._y.read((n, filter_, *positions), "float64", exists)
        return only_if(self._x.inside((n, 0, *cells)), x * y)

    def _result(self, at: At) -> Expr:
        geometry, (_, channel, filter_) = self.geometry, self._indices(at)
        offset = geometry.weight_offset(0, channel, filter_, self.task.each("tap"), lowered)
        value = encode(self.sums(at).astype(self.problem.sum_dtype), self.problem.weight_dtype)
        exists = all_of(channel < lowered(geometry.channels), filter_ < lowered(self._filters))
        return put(flat(self.problem.weight)(offset=offset), value, exists)
