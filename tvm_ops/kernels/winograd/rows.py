"""Reads the rows of a tile from a float volume whose channels lie last, with few instructions for each."""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from tvm_ops.kernels.conv.prologue import SourceArray, arrays_of
from tvm_ops.kernels.stages.axes import At, Axes, chosen, stage
from tvm_ops.kernels.stages.magnitudes import bits_type
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if
from tvm_ops.kernels.stages.prefetch import fetching_cell
from tvm_ops.kernels.stages.views import View, decode
from tvm_ops.problem.sizes import Extent, divides

_latest = te.comm_reducer(lambda _, later: later, lambda dtype: tirx.const(0, dtype), "latest")


class TileRows:
    """Two `tables` say where a tile's cells lie along W, and which of them are padding. A row then takes one
    branch for each of the source's `parts`, and reads the nearest cells and masks them.

    `locate` gives the (n, c, d, h, w) of a tile's cell and channel. A `line` of channels starts at a multiple
    of each of the `steps`. The line of a cell that lies `ahead` along W is fetched, unless that is zero.
    """

    def __init__(
        self, name: str, view: View, dtype: str, tiles: Axes, width: int,
        locate: Callable[[At], Sequence[Expr]], line: int, steps: Sequence[Extent], ahead: int,
    ) -> None:  # fmt: skip
        self._view, self._dtype, self._locate, self._line = view, dtype, locate, line
        self._arrays, self._width, self._ahead = arrays_of(view), width, ahead
        self._is_whole = all(divides(line, count) for count in (*steps, *self._counts))
        self.parts = {"part": len(self._arrays)}
        # A line that two parts share has zeros in each one's other lanes.
        self.reducer = _latest if self._is_whole or len(self._arrays) == 1 else te.sum
        last = index(view.strided.shape[4] - 1)

        def along_row(at: At) -> Expr:
            return locate(at.moved(line=0, channel=0, cell_d=0, cell_h=0))[-1]

        def offset(at: At) -> Expr:
            nearest = tirx.max(tirx.min(along_row(at), last), index(0))
            return chosen(at.array, [array.offset((0, 0, 0, 0, nearest)) for array in self._arrays])

        def mask(at: At) -> Expr:
            return -all_of(along_row(at) >= 0, along_row(at) <= last).astype(bits_type(dtype))

        cells = {"cell_w": width}
        self._offsets = stage(
            f"{name}_offsets", tiles | cells | {"array": len(self._arrays)}, offset, None, "cell_w"
        )
        self._masks = stage(f"{name}_masks", tiles | cells, mask, whole_from="cell_w")
        self.tables = (self._offsets, self._masks)

    @property
    def _counts(self) -> list[Extent]:
        return [array.part.channels for array in self._arrays]

    def read(self, at: At) -> Expr:
        """The term of a cell's `part`, which is skipped where that part has none of the line's channels."""
        n, channel, d, h, _ = self._locate(at)
        first, values, overlaps = self._locate(at.moved(channel=0))[1], [], []
        for number, (array, count) in enumerate(zip(self._arrays, self._counts, strict=True)):
            start = lowered(sum(self._counts[:number]))
            values.append(self._of_array(at, number, array, (n, channel - start, d, h, 0)))
            overlaps.append(all_of(first + self._line > start, first < start + lowered(count)))
        needed = all_of(self._view.inside((n, 0, d, h)), chosen(at.part, overlaps))
        return only_if(needed, chosen(at.part, values))

    def _of_array(self, at: At, number: int, array: SourceArray, row: Sequence[Expr]) -> Expr:
        (n, channel, *_), view, zero = row, array.view, tirx.const(0, self._dtype)
        valid: Expr = self._is_whole or all_of(channel >= 0, channel < lowered(array.part.channels))
        offset = array.offset(row) + self._offsets(at, array=number)
        stored = decode(view.holder(offset), view.dtype, self._dtype)
        stored = stored if valid is True else te.if_then_else(valid, stored, zero)
        bits, mask = bits_type(self._dtype), self._masks(at)
        if self.reducer is te.sum:  # under a `Select`, the simplifier would unmask the loads
            mask &= -valid.astype(bits)
        value = tirx.reinterpret(bits, array.finished(stored, n, channel, valid))
        value = tirx.reinterpret(self._dtype, value & mask)
        if not self._ahead:
            return value
        later = view.holder(offset + array.offset((0, 0, 0, 0, self._ahead)))
        is_new = all_of(tirx.EQ(at.part, index(number)), at.cell_w >= self._width - self._ahead)
        return fetching_cell(later, is_new, value)
