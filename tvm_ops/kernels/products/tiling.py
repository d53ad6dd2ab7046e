"""How products are cut into tasks, blocks and register tiles."""

import math
from dataclasses import dataclass, replace

from tvm_ops.machine.table import Machine, lanes_for
from tvm_ops.problem.plan import Knobs
from tvm_ops.problem.products import Attention, BatchedProduct
from tvm_ops.problem.sizes import Extent, ceil_div, evened, larger, round_up, smaller

_TASK_CELLS = 1 << 15  # of a task's queries and its sums, which stay in L2
_MOST_QUERIES = 512
_MOST_ROWS, _MOST_COLUMNS = 256, 512  # of a task's part of a product


@dataclass
class Tile:
    """A register tile."""

    rows: int
    columns: int
    lanes: int

    @property
    def width(self) -> int:
        return self.columns * self.lanes


class _Tiling:
    """A register tile takes a `block` of its sums' terms at once."""

    grid: dict[str, Extent]

    def __init__(self, machine: Machine, knobs: Knobs) -> None:
        self.tile, self.block = Tile(knobs["rows"], knobs["columns"], machine.lanes(4)), knobs["block"]


def _shared_out(tiles: Extent, most: int, others: Extent, knobs: Knobs) -> tuple[Extent, Extent]:
    """The tasks along one axis, and the tiles of each: fewer where the `others` leave threads idle."""
    tasks = smaller(larger(ceil_div(tiles, most), ceil_div(knobs["tasks"], others)), tiles)
    each = ceil_div(tiles, tasks)
    return ceil_div(tiles, each), each


def _grid(name: str, extents: tuple[Extent, ...]) -> dict[str, Extent]:
    return {f"{name}{axis}": extent for axis, extent in enumerate(extents)}


class ProductTiling(_Tiling):
    """A task has `row_tiles` by `column_tiles` register tiles of one result."""

    def __init__(self, problem: BatchedProduct, machine: Machine, knobs: Knobs) -> None:
        super().__init__(machine, knobs)
        across, down = ceil_div(problem.columns, self.tile.width), ceil_div(problem.rows, self.tile.rows)
        self.column_tiles = evened(_MOST_COLUMNS // self.tile.width, across)
        self.batch = _grid("batch", problem.batch)
        self.grid = self.batch | {"across": ceil_div(across, self.column_tiles)}
        others = math.prod(self.grid.values())
        self.grid["down"], self.row_tiles = _shared_out(down, _MOST_ROWS // self.tile.rows, others, knobs)


class AttentionTiling(_Tiling):
    """A task has some `tiles` of one head's queries, which a vector runs along."""

    def __init__(self, problem: Attention, machine: Machine, knobs: Knobs) -> None:
        super().__init__(machine, knobs)
        queries = min(_TASK_CELLS // max(problem.width, problem.value_width), _MOST_QUERIES)
        tiles, most = ceil_div(problem.queries, self.tile.width), ceil_div(queries, self.tile.width)
        self.heads = _grid("head", problem.heads)
        self.matrices = _grid("batch", problem.batch) | self.heads
        parts, self.tiles = _shared_out(tiles, most, math.prod(problem.matrices), knobs)
        self.grid = self.matrices | {"part": parts}
        self.key_group = machine.registers // 8  # keys whose weights are made together
        self.value_tile = replace(self.tile, rows=min(self.tile.rows, problem.value_width))
        self.result_lanes = lanes_for(problem.value_width, self.tile.lanes)
        self.channels = round_up(round_up(problem.value_width, self.value_tile.rows), self.result_lanes)
