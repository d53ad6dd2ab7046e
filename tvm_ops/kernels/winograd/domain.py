"""Takes a block of a volume's tiles into Winograd's domain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm_ops.kernels.direct.gather import Indices
from tvm_ops.kernels.stages.markers import Expr, Tensor, stage
from tvm_ops.kernels.stages.prefetch import prefetches
from tvm_ops.kernels.stages.staging import Box, Staged, staged
from tvm_ops.kernels.stages.views import View, unflatten
from tvm_ops.kernels.stages.words import read_word, settled
from tvm_ops.kernels.winograd.separable import Separable, separable
from tvm_ops.kernels.winograd.tiling import Tiles
from tvm_ops.problem.sizes import ceil_div


def run_origin(tiling: Tiles, block: Expr, run: Expr, source: bool) -> list[Expr]:
    """The (n, d, h, w) where a run's first tile starts, in the source or in the target."""
    n, *tiles = unflatten(block * tiling.runs + run, tiling.run_grid)
    tiles[2] = tiles[2] * tiling.run
    return [n] + [
        tile // t.spread * t.spread * (t.advance if source else t.outputs)
        + tile % t.spread
        + t.first * source
        for tile, t in zip(tiles, tiling.transforms, strict=True)
    ]


def prefetch_runs(
    tiling: Tiles,
    view: View,
    source: bool,
    lead: Sequence[int],
    slots: Sequence[int],
    channels: int,
    where: Callable[[Indices], Indices],
) -> Tensor:
    """Of a block's runs. `where` gives the block and first channel."""

    def start(at: Indices, run: Expr, rows: Indices) -> Indices:
        block, first_channel = where(at)
        n, d, h, w = run_origin(tiling, block, run, source)
        return (
            n,
            first_channel,
            d + rows[1] * tiling.transforms[0].spread,
            h + rows[2] * tiling.transforms[1].spread,
            w,
        )

    box = (1, channels, *tiling.run_extents(source))
    return prefetches(
        "source_ahead" if source else "target_ahead", view, lead, slots, tiling.runs, box, start
    )


@dataclass(frozen=True)
class Transformed:
    """A block's tiles in Winograd's domain, indexed (lead..., points..., run, tile, line, channel).

    A product that sums over tiles wants them side by side instead: then `by_line` puts the line first.
    """

    tensor: Tensor
    passes: Separable
    patch: Staged | None
    run: int
    line: int
    by_line: bool

    def read(self, lead: Indices, points: Indices, tile: Expr, channel: Expr) -> Expr:
        tiles, line = (tile // self.run, tile % self.run), channel // self.line
        return self.tensor[
            (*lead, *points, *((line, *tiles) if self.by_line else (*tiles, line)), channel % self.line)
        ]


def transformed(
    name: str,
    tiling: Tiles,
    view: View,
    source: bool,
    lead: Sequence[int],
    channels: int,
    where: Callable[[Indices], Indices],
) -> Transformed:
    """Applies B to the source, or A's transpose to the target. `where` gives the block and first channel."""
    transforms, word = tiling.transforms, tiling.word
    matrices = [transform.b if source else transform.a.T for transform in transforms]
    line, lanes = tiling.line(ceil_div(channels, word.size))
    lines = ceil_div(channels, line * word.size)

    def locate(outer: Indices, rows: Indices, w: Expr, channel: Expr) -> Indices:
        block, first_channel = where(outer[:-2])
        n, d, h, first_w = run_origin(tiling, block, outer[-2], source)
        d, h = (start + row * t.spread for start, row, t in zip((d, h), rows, transforms, strict=False))
        return n, first_channel + outer[-1] * line * word.size + channel, d, h, first_w + w

    outer, patch = (*lead, tiling.runs, lines), None
    *rows, cells = tiling.run_extents(source)
    if view.strided.planar:
        box = Box(outer, rows, cells, line * word.size, False, tiling.vector)
        patch = staged(f"{name}_patch", view, word, box, locate, linear=True)

    def load(tile: Indices, at: Indices, channel: Expr) -> Expr:
        cell = (tile[:-1], at[:2], tiling.within_run(tile[-1], at[2], source))
        if patch:
            return patch.read(*cell, channel)
        # Channels past the last meet zero weights, so any value will do.
        return read_word(
            word, channel, line * word.size, view.dtype, lambda c: view.stored(locate(*cell, c)), linear=True
        )

    passes = separable(
        name, matrices, (2, 1, 0), load, (*outer, tiling.run), line, lanes, costly_read=not patch
    )
    by_line = tiling.problem.contraction == "weights"

    def last_pass(*indices: Expr) -> Expr:
        run, tile, which_line = (*indices[-3:-1], indices[-4]) if by_line else indices[-4:-1]
        return settled(word, passes.read((*indices[:-7], run, which_line, tile), indices[-7:-4], indices[-1]))

    tiles = (lines, tiling.runs, tiling.run) if by_line else (tiling.runs, tiling.run, lines)
    tensor = stage(name, (*lead, *passes.extents, *tiles, line), last_pass, whole=7)
    return Transformed(tensor, passes, patch, tiling.run, line, by_line)
