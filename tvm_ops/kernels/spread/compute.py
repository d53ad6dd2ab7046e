"""Each row of grad_x, written window by window."""

from tvm import tirx

from tvm_ops.kernels.stages.axes import At, Task, chosen, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if, put
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.windows import Adaptive
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import ceil_div, round_up


class Spread:
    """A task takes some `lines` of one plane. For each, `shares` adds up the rows of grad_y that cover it.

    A window's last vector runs on into cells that later windows then overwrite. Only its first cell can
    belong to the window before too, whose share is added afterwards.
    """

    def __init__(self, problem: Pooling, lines: int, lanes: int) -> None:
        self.grad_y, self.grad_x = map(View.of, (*problem.inputs, *problem.outputs))
        self.dtype = problem.x_dtype
        batch, channels, depth, height, _ = problem.x.shape
        self.task = Task(item=batch, channel=channels, plane=depth, block=ceil_div(height, lines))
        self.lines, self.lanes, pairs = lines, lanes, list(zip(*problem.sizes, strict=True))
        self.windows = [Adaptive.of(size, out, lowered) for size, out in pairs]
        self.covers = [Adaptive.of(out, size, lowered) for size, out in pairs[:2]]
        width = self.windows[2]
        self.share_lanes = lanes_for(width.out, lanes)
        windows = {"window": round_up(width.out, self.share_lanes)}
        self.bounds = stage("bounds", {"window": width.out, "entry": 2}, self._bound, whole_from="window")
        self.weights = stage("weights", windows, lambda at: self._inverse(width, at.window))
        taps = {"tap_d": self.covers[0].taps, "tap_h": self.covers[1].taps}
        self.shares = stage("shares", {"line": lines} | windows, self._share, taps, whole_from="window")
        cells = {"line": lines, "window": width.out, "vector": ceil_div(width.taps, lanes), "lane": lanes}
        self.result = stage("result", cells, self._result)
        overlaps = stage("overlaps", {"line": lines, "window": width.out}, self._overlap)
        self.launch = Launch(self.task, self.result, overlaps)

    def _inverse(self, window: Adaptive, position: Expr) -> Expr:
        return tirx.const(1, self.dtype) / index(window.length(position)).astype(self.dtype)

    def _bound(self, at: At) -> Expr:
        """A window's first cell, and a number that is positive if the window before holds that too."""
        width = self.windows[2]
        return chosen(
            at.entry, [index(width.cell(at.window, 0)), at.window * lowered(width.size) % width.out]
        )

    def _line(self, at: At) -> Expr:
        return self.task.block * self.lines + at.line

    def _share(self, at: At) -> Expr:
        task, needed = self.task, [self._line(at) < lowered(self.windows[1].size)]
        row, weight = [], tirx.const(1, self.dtype)
        for window, cover, cell, tap in zip(
            self.windows, self.covers, (task.plane, self._line(at)), at.each("tap"), strict=False
        ):
            row.append(index(cover.cell(cell, tap)))
            needed += cover.hits(cell, tap)
            weight *= self._inverse(window, row[-1])
        place = (task.item, task.channel, *row, at.window)
        grad = self.grad_y.read(place, self.dtype, at.window < self.windows[2].out)
        return only_if(all_of(*needed), grad * self.weights(at) * weight)

    def _cell(self, at: At, within: Expr) -> Expr:
        task, start = self.task, self.bounds(at, entry=0)
        return self.grad_x.cell((task.item, task.channel, task.plane, self._line(at), start + within))

    def _result(self, at: At) -> Expr:
        height, width = (lowered(window.size) for window in self.windows[1:])
        line, within = self._line(at), at.vector * self.lanes + at.lane
        own = self.bounds(at, entry=0) + within < tirx.min(height - line, self.lines - at.line) * width
        return only_if(line < height, put(self._cell(at, within), self.shares(at), own))

    def _overlap(self, at: At) -> Expr:
        cell, before = self._cell(at, 0), self.shares(at, window=tirx.max(at.window - 1, index(0)))
        added = put(cell, cell + before, self.bounds(at, entry=1) > 0)
        return only_if(self._line(at) < lowered(self.windows[1].size), added)
