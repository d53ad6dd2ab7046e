"""Copies a region of a volume into cache: padded, converted, and in the order that a kernel wants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvm_ops.kernels.stages.axes import At, Axes, Stage, each, stage
from tvm_ops.kernels.stages.markers import Expr, only_if, with_producers
from tvm_ops.kernels.stages.packing import read_word
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.stages.word import Word
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.sizes import Extent, capped, ceil_div, round_up, usual


@dataclass(frozen=True)
class Region:
    """The `outer` axes say which region this is. Its own are `channel`, and `cell_d` and its kin."""

    outer: Axes
    cells: Sequence[int]
    channels: Extent
    planar: bool  # ordered (channel, cells) rather than (cells, channel)
    lanes: int
    slices: Axes = field(default_factory=dict)  # leading axes that pick channels of the source
    twinned: bool = False  # a word holds one channel of two regions, which the index `twin` tells apart
    is_read: Callable[[At], Expr] | None = None  # of a cell_w, where an open row may end within the region


@dataclass(frozen=True)
class Staged:
    """`unturned` is the plain copy that `copy` transposes, if the source has the other order."""

    region: Region
    copy: Stage
    unturned: Stage | None
    width_lanes: int
    channel_lanes: int
    interleaved: bool
    in_rows: bool  # whether a vector takes the few channels of several cells


def staged(
    name: str,
    view: View,
    word: Word,
    region: Region,
    locate: Callable[[At], Sequence[Expr]],
    linear: bool = False,
) -> Staged:
    """`locate` gives the (n, c, d, h, w) to copy from. The copy counts channels in words, and is zero outside
    the volume."""
    *rows, width = region.cells
    parts = region.channels * (word.size if region.twinned else 1)
    turned, words = region.planar != view.strided.planar, ceil_div(parts, word.size)
    width_lanes = lanes_for(width, region.lanes) if region.planar or turned else 1
    channel_lanes = (
        lanes_for(usual(words), region.lanes)
        if turned
        else 1
        if region.planar
        else capped(region.lanes, words)
    )
    channel = {"channel": round_up(words, channel_lanes)}
    cells = region.slices | each("cell", (*rows, round_up(width, width_lanes)))

    plain = type(view) is View and not (turned or region.planar or region.slices) and word.size == 1
    in_rows = plain and view.strided.is_narrow and region.channels == view.strided.block

    def where_read(body: Callable[[At], Expr], step: int) -> Callable[[At], Expr]:
        if not (is_read := region.is_read) or in_rows:
            return body
        return lambda at: only_if(
            with_producers(is_read(at.moved(cell_w=at.cell_w // step * step))), body(at)
        )

    def load(at: At) -> Expr:
        def stored(channel: Expr) -> tuple[Expr, Expr]:
            if region.twinned:
                return view.stored(locate(at.moved(twin=channel % word.size)))
            return view.stored(locate(at.moved(channel=channel)))

        return read_word(word, at.channel, parts, view.dtype, stored, linear)

    unturned, own = None, region.slices | channel | cells if region.planar else cells | channel
    if turned and region.planar:
        unturned = stage(f"{name}_unturned", region.outer | cells | channel, load)
    elif turned:
        row = {"cell_w": cells.pop("cell_w")}
        axes = region.outer | cells | channel | row
        unturned = stage(f"{name}_unturned", axes, where_read(load, width_lanes), whole_from="cell_w")
        own["cell_w"] = round_up(width, 4)
    body = where_read(unturned or load, width_lanes if region.planar else 4 if turned else 1)
    copy = stage(name, region.outer | own, body, whole_from=next(iter(own)))
    return Staged(region, copy, unturned, width_lanes, channel_lanes, view.interleaved, in_rows)
