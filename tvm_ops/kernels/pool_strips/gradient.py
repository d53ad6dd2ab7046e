"""Each cell of x gathers the gradients of the windows whose index names it."""

import math

from tvm import tirx

from tvm_ops.kernels.pool.out_of_window import flag_out_of_window
from tvm_ops.kernels.pool_strips.places import Places
from tvm_ops.kernels.stages.axes import At, flatten, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if
from tvm_ops.kernels.stages.prefetch import prefetch
from tvm_ops.kernels.stages.views import View


def _unsigned(value: Expr) -> Expr:
    """TVM would widen a comparison of signed integers to 64 bits."""
    return tirx.reinterpret("uint32", value.astype("int32"))


class GradientOfMaxima:
    """A task has `checked` its windows' indices. Then for each register tile it loads `where` and `grads` of
    one row of windows after another, and keeps the `sums` for its `result`."""

    def __init__(self, places: Places) -> None:
        self.places, self.tiling, self.task = places, (tiling := places.tiling), places.task
        self.grad_y, self.indices = map(View.of, tiling.problem.inputs)
        block = {"line": tiling.bands * tiling.lines, "cell": tiling.strips * tiling.positions}
        self.checked = stage("checked", block | {"vector": tiling.vectors, "lane": tiling.lanes}, self._check)
        cells = places.tiles | places.rows | {"cell": tiling.cells, "lane": tiling.lanes}
        self.where = stage("where", cells, self._where, whole_from="cell")
        self.grads = stage("grads", cells, self._grad, whole_from="cell")
        tile, steps = places.tiles | places.tile, places.rows | {"tap_w": tiling.width.taps}
        self.sums = stage("sums", tile, self._term, steps, whole_from="line")
        self.result = stage("result", tile, lambda at: places.write(at, self.sums(at)))
        self.launch = Launch(self.task, self.checked, self.result)

    def _check(self, at: At) -> Expr:
        """An index is in its window if whole planes and rows take it back to the window's first row."""
        tiling, (_, h, w) = self.tiling, self.places.first(0, 0)
        window, size = (self.task.plane, h + at.line, w + at.cell), tiling.problem.sizes[0]
        place = (self.task.item, self.places.channel(at), *window)
        starts, lengths = [], []
        for sweep, position in zip(tiling.sweeps, window, strict=True):
            start = position * sweep.axis.stride - sweep.axis.before
            starts.append(tirx.max(start, index(0)))
            lengths.append(tirx.min(start + sweep.axis.kernel, index(sweep.target)) - starts[-1])
        given = tirx.reinterpret("uint64", self.indices.cell(place))
        offset = tirx.min(given, index(math.prod(size)).astype("uint64")).astype("uint32")
        offset = tirx.reinterpret("int32", offset) - index(flatten(starts, size)).astype("int32")
        for axis, sweep in enumerate(tiling.sweeps[:2]):
            for tap in range(1, sweep.axis.kernel):
                step = tirx.Select(lengths[axis] > tap, index(math.prod(size[axis + 1 :])), index(0))
                nearer = tirx.min(_unsigned(offset), _unsigned(offset - step.astype("int32")))
                offset = tirx.reinterpret("int32", nearer)
        exists = all_of(
            *(at < lowered(sweep.source) for at, sweep in zip(window, tiling.sweeps, strict=True))
        )
        outside = flag_out_of_window(_unsigned(offset) >= _unsigned(lengths[2]))
        grad = self.grad_y.cell((self.task.item, self.places.channel(at.moved(lane=0)), *window))
        return only_if(exists, prefetch(grad) + outside)

    def _where(self, at: At) -> Expr:
        """A window beyond the row's ends names no cell."""
        where = self.indices.cell(self.places.nearest(at)).astype("int32")
        return only_if(self.places.has_row(at), where | self.places.beyond(at).astype("int32"))

    def _grad(self, at: At) -> Expr:
        return only_if(self.places.has_row(at), self.grad_y.read(self.places.nearest(at), self.tiling.dtype))

    def _term(self, at: At) -> Expr:
        _, height, width = self.tiling.sweeps
        tap_h = height.source_cell(at.line, 0) - height.extremes[0] - at.row
        cell = width.source_cell(at.target, at.tap_w) - width.extremes[0]
        covers = [
            *(tap_h >= 0, tap_h < height.taps, *height.has_tap(at.line % height.phases, tap_h)),
            *width.has_tap(at.target % width.phases, at.tap_w),
        ]
        own = index(flatten(self.places.target(at), self.tiling.problem.sizes[0]))
        named = tirx.EQ(_unsigned(self.where(at, cell=cell)), _unsigned(own))
        # Adding minus zero changes nothing, so LLVM makes that one masked addition.
        nothing = tirx.const(-0.0 if self.tiling.machine.has_mask_registers else 0.0, self.tiling.dtype)
        term = tirx.Select(named, self.grads(at, cell=cell), nothing)
        return only_if(all_of(self.places.has_row(at), *covers), term)
