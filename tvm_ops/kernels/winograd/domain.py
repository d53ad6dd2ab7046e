"""Takes a block of a volume's tiles into Winograd's domain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm_ops.kernels.stages.axes import At, Axes, Coordinates, Stage, each, stage, unflatten_unsigned
from tvm_ops.kernels.stages.markers import Expr, lowered, only_if, with_producers
from tvm_ops.kernels.stages.packing import read_word, settled
from tvm_ops.kernels.stages.prefetch import claiming, fetching, prefetches
from tvm_ops.kernels.stages.staging import Region, Staged, staged
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.winograd.rows import TileRows
from tvm_ops.kernels.winograd.separable import Separable, Watch, separable
from tvm_ops.kernels.winograd.tiling import MOST_BLOCK_TILES, TileBlocks
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import Extent, ceil_div, is_open


class Runs:
    """Where the runs of a block lie, and those of the next. The `outer` axes say which block it is."""

    def __init__(self, tiling: TileBlocks, outer: Axes, block: Callable[[At], Expr], item: Expr = 0) -> None:
        self.tiling, self.outer, self._block, self._item = tiling, outer, block, item
        # A table of fixed size stays on the stack, where LLVM knows that no store can change it.
        blocks = 2 if tiling.fetches_blocks else 1
        entries = blocks * (MOST_BLOCK_TILES if is_open(tiling.runs) else tiling.runs)
        self.coordinates = Coordinates.of(
            outer, entries, lambda at: block(at) * lowered(tiling.runs), tiling.run_grid, blocks * tiling.runs
        )

    def filled(self, at: At, step: int = 1) -> Expr:
        """How many of the block's slots have a tile, in whole steps. It may be more than there are."""
        tiling, block = self.tiling, self._block(at)
        if tiling.ends_with_row:
            run = unflatten_unsigned(block, tiling.run_grid)[-1]
            left = lowered(tiling.transforms[2].tiles) - run * tiling.run
        else:
            left = (lowered(tiling.all_runs) - block * lowered(tiling.runs)) * tiling.run
        return (left + step - 1) // step * step

    def holds(self, at: At, slot: Expr, step: int = 1) -> Expr:
        """The condition under which a slot's stages run."""
        return with_producers(slot < self.filled(at, step)) if is_open(self.tiling.all_runs) else True

    def tile(self, at: At) -> list[Expr]:
        """The item, and the tile's number along D, H and W, of the axes `run` and `tile`."""
        *batch, depth, height, run = self.coordinates(at, at.run)
        return [batch[0] if batch else self._item, depth, height, run * self.tiling.run + at.tile]

    def cell(self, at: At, source: bool) -> list[Expr]:
        """The (n, d, h, w) of the axes `run` and `cell_d` to `cell_w`, in the source or in the target."""
        (n, *tiles), transforms = self.tile(at.moved(tile=0)), self.tiling.transforms
        d, h, w = (
            tile // t.spread * t.spread * (t.advance if source else t.outputs)
            + tile % t.spread
            + t.first * source
            for tile, t in zip(tiles, transforms, strict=True)
        )
        d, h = d + at.cell_d * transforms[0].spread, h + at.cell_h * transforms[1].spread
        return [n, d, h, w + at.cell_w]

    def prefetches(
        self, view: View, source: bool, outer: Axes, slots: Axes, channels: Extent,
        first: Callable[[At], Expr], following: bool = True, wanted: Expr = True,
    ) -> list[Stage]:  # fmt: skip
        """Of `channels` from the `first`, under the `following` block's runs or under this one's."""

        def start(at: At) -> Sequence[Expr]:
            n, *cell = self.cell(
                at.moved(cell_w=shared, run=at.box + lowered(following * self.tiling.runs)), source
            )
            return (n, first(at), *cell)

        depth, height, width = self.tiling.run_extents(source)
        # The tile before has the first cells too.
        shared = width - self.tiling.within_run(1, 0, source) if is_open(channels) else 0
        box = (1, channels, depth, height, width - shared)
        return prefetches(view, outer, slots, self.tiling.runs, box, start, wanted)


@dataclass(frozen=True)
class Transformed:
    """A block's tiles in Winograd's domain: `points` goes by cell, run, tile, line and channel."""

    points: Stage
    separable: Separable
    patch: Staged | None
    tables: Sequence[Stage]  # one of each for a tile

    def read(self, at: At, point: Sequence[Expr], slot: Expr, channel: Expr) -> Expr:
        """`slot` counts the tiles of the block."""
        run, line = self.points.axes["tile"], self.points.axes["channel"]
        return self.points(
            at,
            **each("cell", point),
            run=slot // run,
            tile=slot % run,
            line=channel // line,
            channel=channel % line,
        )


def transformed(
    name: str, runs: Runs, view: View, source: bool, first: Expr, channels: Extent, step: int = 1,
    watch: Watch | None = None, stored_point: Callable[[Expr, Expr], Expr] = lambda channel, value: value,
) -> Transformed:  # fmt: skip
    """Applies B to the source, or A's transpose to the target, for `channels` from the `first`.

    The products read `step` slots at a time.
    """
    tiling, word = runs.tiling, runs.tiling.word
    matrices = [transform.b if source else transform.a.T for transform in tiling.transforms]
    line, lanes = tiling.line(ceil_div(channels, word.size))
    run, tile, lines = (
        {"run": tiling.runs},
        {"tile": tiling.run},
        {"line": ceil_div(channels, line * word.size)},
    )

    def locate(at: At) -> Sequence[Expr]:
        n, *cell = runs.cell(at, source)
        return (n, first + at.line * line * word.size + at.channel, *cell)

    def is_read(at: At) -> Expr:
        return at.cell_w < tiling.within_run(runs.filled(at, step) - 1, matrices[2].shape[1], source)

    patch = None
    if view.strided.planar:
        region = Region(
            runs.outer | run | lines, tiling.run_extents(source), line * word.size, False, tiling.vector
        )
        if tiling.ends_with_row:
            region = replace(region, is_read=is_read)
        patch = staged(f"{name}_patch", view, word, region, locate, linear=True)

    def in_run(at: At) -> At:
        return at.moved(cell_w=tiling.within_run(at.tile, at.cell_w, source))

    # The weights have since pushed most of this block out of L2, so fetch what the next tile adds.
    is_fetched = tiling.prefetched and tiling.transforms[2].spread == 1
    advance, width = tiling.within_run(1, 0, source) if is_fetched else 0, matrices[2].shape[1]

    def load(at: At) -> Expr:
        at = in_run(at)
        if patch:
            return patch.copy(at)

        def stored(channel: Expr) -> tuple[Expr, Expr]:
            return view.stored(locate(at.moved(channel=channel)))

        # Channels past the last meet zero weights, so any value will do.
        if word.size == 1:
            value = view.read_in_row(locate(at), word.part)
        else:
            value = read_word(word, at.channel, line * word.size, view.dtype, stored, linear=True)
        if not advance:
            return value
        ahead = locate(at.moved(cell_w=at.cell_w + advance, channel=at.channel * word.size))
        return fetching(view, ahead, at.cell_w >= width - advance, value)

    tiles = runs.outer | run | lines | tile
    if patch or word.size > 1 or view.interleaved:
        rows, steps = None, separable(name, matrices, (2, 1, 0), load, tiles, line, lanes, not patch, watch)
    else:
        per_group = tiling.geometry.source_channels if source else tiling.filters
        rows = TileRows(
            name, view, word.part, runs.outer | run | tile, width, lambda at: locate(in_run(at)), line,
            (channels, per_group), advance,
        )  # fmt: skip
        steps = separable(
            name, matrices, (2, 1, 0), rows.read, tiles, line, lanes, True, watch, rows.parts, rows.reducer
        )
    # A product that sums over tiles wants them side by side, and one that sums over channels wants those.
    # With open channels, though, only tiles that lie side by side are at known distances.
    by_line = tiling.problem.contraction == "weights" or is_open(channels)
    order = lines | run | tile if by_line else run | tile | lines
    axes = runs.outer | steps.cells | order | {"channel": line}

    def point(at: At) -> Expr:
        value = stored_point(at.line * line + at.channel, settled(word, steps.read(at)))
        value = claiming(value) if tiling.claims_lines and lanes * tiling.item_bytes == LINE_BYTES else value
        return only_if(runs.holds(at, at.run * tiling.run + at.tile, step), value)

    points = stage(name, axes, point, whole_from="cell_d")
    return Transformed(points, steps, patch, rows.tables if rows else ())
