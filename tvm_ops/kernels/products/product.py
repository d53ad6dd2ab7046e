"""A batched product. A task copies a block of each factor, and adds their product to its part of y."""

from tvm import te

from tvm_ops.kernels.products.matrices import FLOAT, Span, matrices_of, number
from tvm_ops.kernels.products.tiling import ProductTiling
from tvm_ops.kernels.stages.axes import At, Task, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, only_if, put, with_producers
from tvm_ops.kernels.stages.micro_kernel import Factors, micro_kernel
from tvm_ops.problem.products import BatchedProduct
from tvm_ops.problem.sizes import ceil_div
from tvm_ops.schedules.products import schedule_product


def product(problem: BatchedProduct, tiling: ProductTiling) -> Launch:
    task, tile = Task(**tiling.grid), tiling.tile
    a, b, y = matrices_of(problem, [task[axis] for axis in tiling.batch], tile.lanes).values()
    blocks = {"block": ceil_div(problem.depth, tiling.block)}
    panels = blocks | {"column_tile": tiling.column_tiles}
    tiles = panels | {"row_tile": tiling.row_tiles}

    def first_row(at: At) -> Expr:
        return (task.down * index(tiling.row_tiles) + at.row_tile) * tile.rows

    def first_column(at: At) -> Expr:
        return (task.across * index(tiling.column_tiles) + at.column_tile) * tile.width

    terms = Span("term", tiling.block, lambda at: at.block * tiling.block, problem.depth)
    rows = Span("row", tile.rows, first_row, problem.rows, tile.rows)
    columns = Span("cell", tile.width, first_column, problem.columns, tile.width)
    left = a.copy(blocks | {"row_tile": tiling.row_tiles}, rows, terms)
    right = b.copy(panels, terms, columns, along=columns)

    def in_tile(at: At) -> At:
        return at.moved(cell=at.column * tile.lanes + at.lane)

    sums = micro_kernel(
        tiles, tile, {"term": tiling.block}, FLOAT,
        lambda at: Factors(left(at), right(in_tile(at)), [terms.inside(at)]),
    )  # fmt: skip

    def result(at: At) -> Expr:
        cell = y.cell(rows.place(at), columns.place(in_tile(at)))
        total = sums(at) + te.if_then_else(at.block > 0, cell, number(0))
        begun = (with_producers(span.first(at) < index(span.extent)) for span in (columns, rows))
        return only_if(all_of(*begun, rows.inside(at)), put(cell, total, columns.inside(in_tile(at))))

    launch = Launch(task, stage("result", sums.axes, result))
    schedule_product(launch, sums, left, right)
    return launch
