"""Weights in Winograd's domain, packed in the order that the products read them."""

import math
from collections.abc import Sequence

from tvm_ops.kernels.conv.operands import GatherOperands
from tvm_ops.kernels.stages.axes import At, Stage, Task, each, flatten, memory, stage, unflatten
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, at_most, lowered, put
from tvm_ops.kernels.stages.packing import settled, word_dtype
from tvm_ops.kernels.winograd.limits import Limits
from tvm_ops.kernels.winograd.separable import separable
from tvm_ops.kernels.winograd.tiling import WinogradTiling
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import ceil_div, round_up

_QUAD = 4


class Taps:
    """A `task` gathers the weights that join one word of channels to a register tile of filters, or
    else a `span` of words.

    Where a filter's taps lie side by side, `quads` reads four at a time, which a schedule can transpose.
    """

    quads: Stage | None = None

    def __init__(self, tiling: WinogradTiling, operands: GatherOperands, span: int = 0) -> None:
        geometry, channel = tiling.geometry, {"channel": tiling.tile_filters}
        self.lanes, kernel = tiling.lanes, geometry.kernel
        shared = {"span": ceil_div(tiling.words, span)} if span else {"word": tiling.words}
        self.task = task = Task(group=geometry.groups, filter_tile=tiling.filter_tiles, **shared)
        words = {"word": span} if span else {}

        def weight(at: At, taps: Sequence[Expr]) -> Expr:
            filter_ = task.filter_tile * tiling.tile_filters + at.channel
            filter_ = at_most(filter_, tiling.filters - 1, tiling.filter_tiles * tiling.tile_filters - 1)
            word = task.word if not span else task.span * span + at.word
            word = at_most(word, tiling.words - 1, round_up(tiling.words, span or 1) - 1)
            return operands.read_weight(tiling.word, task.group, word, filter_, taps, linear=True)

        count = math.prod(kernel)
        if geometry.has_tap_runs and count >= _QUAD and tiling.word.size == 1:
            # The last quad overlaps the one before, so that it reads nothing past the weight's end.
            self.quads = stage(
                "quads",
                words | {"quad": ceil_div(count, _QUAD), "member": _QUAD} | channel,
                lambda at: weight(at, (0, 0, at_most(at.quad * _QUAD, count - _QUAD, count) + at.member)),
                whole_from="quad",
            )

        def load(at: At) -> Expr:
            if not self.quads:
                return weight(at, at.each("cell"))
            tap = flatten(at.each("cell"), kernel)
            place = tap + (tap >= count // _QUAD * _QUAD).astype("int64") * (-count % _QUAD)
            return self.quads(at, quad=place // _QUAD, member=place % _QUAD)

        self.stage = stage("taps", words | each("cell", kernel) | channel, load)


class PackedWeights:
    """A register tile of filters has a panel for each point. `launch` applies G and writes them.

    Those of a pass lie together, unless the passes follow the size, which the packed form must not.
    """

    def __init__(self, tiling: WinogradTiling, operands: GatherOperands) -> None:
        self.tiling, groups, line = tiling, tiling.geometry.groups, LINE_BYTES // tiling.item_bytes
        self.panel = (*tiling.folds, tiling.words, tiling.tile_filters)
        passes, together = (
            (1, tiling.filter_tiles) if tiling.is_derived else (tiling.all_passes, tiling.pass_tiles)
        )
        # Packing writes every point's panel at once, so they lie an odd number of lines apart.
        pitch = (ceil_div(together * math.prod(self.panel), line) // 2 * 2 + 1) * line
        axes = {"group": groups, "passes": passes} | each("point", tiling.points) | {"offset": pitch}
        self.packed = memory("packed", axes, word_dtype(tiling.word))
        self.taps = Taps(tiling, operands)
        task, taps = self.taps.task, self.taps.stage

        matrices = [(t.g * t.denominator).round() if tiling.word.size > 1 else t.g for t in tiling.transforms]
        self.separable = separable(
            "weights", matrices, (2, 1, 0), taps, {}, tiling.tile_filters, tiling.lanes
        )
        self.limits = Limits(tiling, task, taps) if tiling.word.size == 1 else None
        # Larger ones leave the caches before they are read.
        nbytes = math.prod(axes.values()) * tiling.item_bytes
        streamed = (
            line in (tiling.tile_filters, tiling.lanes) and lowered(nbytes) > tiling.machine.last_level_bytes
        )

        def pack(at: At) -> Expr:
            rows = list(zip(at.each("cell"), tiling.folds, strict=True))
            at = at.moved(group=task.group, **each("point", [row // folds for row, folds in rows]))
            within = (*(row % folds for row, folds in rows), task.word, at.channel)
            number, filter_tile = unflatten(task.filter_tile, (passes, together))
            cell = self.cell(at, number, filter_tile, within)
            return put(cell, settled(tiling.word, self.separable.read(at)), streamed=streamed)

        packing = stage("pack", self.separable.cells | {"channel": tiling.tile_filters}, pack)
        self.launch = Launch(task, packing, *([self.limits.stored] if self.limits else []))
        self.launches = [self.launch, *([self.limits.launch] if self.limits else [])]

    def cell(self, at: At, number: Expr, filter_tile: Expr, within: Sequence[Expr]) -> Expr:
        """At the `group` and point of `at`, in pass `number`. `within` is a place in the panel."""
        if self.tiling.is_derived:
            number, filter_tile = 0, number * lowered(self.tiling.pass_tiles) + filter_tile
        return self.packed(at, passes=number, offset=flatten((filter_tile, *within), (1, *self.panel)))
