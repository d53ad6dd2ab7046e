"""Copies a box of a volume into cache: padded, converted, and in the order that a kernel wants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm_ops.kernels.conv.word import Word
from tvm_ops.kernels.stages.markers import Expr, Tensor, stage
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.stages.words import read_word
from tvm_ops.machine.table import lanes_for
from tvm_ops.problem.sizes import ceil_div, round_up

# (lead, rows, w, channel) -> the (n, c, d, h, w) to copy from
Locate = Callable[[Sequence[Expr], Sequence[Expr], Expr, Expr], Sequence[Expr]]


@dataclass(frozen=True)
class Box:
    """`lead` axes say which box this is. It holds `rows` rows of `width` cells of `channels` channels."""

    lead: Sequence[int]
    rows: Sequence[int]
    width: int
    channels: int
    planar: bool  # ordered (channel, rows, w) rather than (rows, w, channel)
    lanes: int
    slices: int = 0  # leading row axes that pick channels of the source, and so vary fastest in it


@dataclass(frozen=True)
class Staged:
    """`unturned` is the plain copy that `tensor` transposes, if the source has the other order."""

    box: Box
    tensor: Tensor
    unturned: Tensor | None
    width_lanes: int
    channel_lanes: int

    def read(self, lead: Sequence[Expr], rows: Sequence[Expr], w: Expr, channel: Expr) -> Expr:
        return self.tensor[(*lead, channel, *rows, w) if self.box.planar else (*lead, *rows, w, channel)]


def staged(name: str, view: View, word: Word, box: Box, locate: Locate, linear: bool = False) -> Staged:
    """The staged tensor counts channels in words. Cells outside the volume are zero."""
    leading = len(box.lead)
    turned = box.planar != view.strided.planar
    width_lanes = lanes_for(box.width, box.lanes) if box.planar or turned else 1
    words = ceil_div(box.channels, word.size)
    channel_lanes = lanes_for(words, box.lanes) if turned else 1 if box.planar else min(words, box.lanes)
    width, channels = round_up(box.width, width_lanes), round_up(words, channel_lanes)

    def load(lead: Sequence[Expr], rows: Sequence[Expr], w: Expr, channel: Expr) -> Expr:
        return read_word(
            word, channel, box.channels, view.dtype, lambda c: view.stored(locate(lead, rows, w, c)), linear
        )

    def copy(stage_name: str, planar: bool, read: Callable[..., Expr], cells: int) -> Tensor:
        whole = len(box.rows) + 2 if stage_name == name else 0
        if planar:
            shape = (*box.lead, channels, *box.rows, cells)
            return stage(
                stage_name, shape, lambda *i: read(i[:leading], i[leading + 1 : -1], i[-1], i[leading]), whole
            )
        shape = (*box.lead, *box.rows, cells, channels)
        return stage(stage_name, shape, lambda *i: read(i[:leading], i[leading:-2], i[-2], i[-1]), whole)

    if not turned:
        return Staged(box, copy(name, box.planar, load, width), None, width_lanes, channel_lanes)
    if box.planar:
        unturned = copy(f"{name}_unturned", False, load, width)
        tensor = copy(name, True, lambda lead, rows, w, c: unturned[(*lead, *rows, w, c)], width)
    else:
        shape = (*box.lead, *box.rows, channels, width)
        unturned = stage(
            f"{name}_unturned", shape, lambda *i: load(i[:leading], i[leading:-2], i[-1], i[-2]), 1
        )
        tensor = copy(
            name, False, lambda lead, rows, w, c: unturned[(*lead, *rows, c, w)], round_up(box.width, 4)
        )
    return Staged(box, tensor, unturned, width_lanes, channel_lanes)
