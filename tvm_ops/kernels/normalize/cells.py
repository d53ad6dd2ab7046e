"""Sums and maps over memory cut into Rows."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

from tvm_ops.kernels.normalize.tiling import BLOCK_ROWS, Rows
from tvm_ops.kernels.stages.axes import At, Stage, Task, memory, stage
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, dtype_of, lowered, only_if, put

WIDE = "float64"  # of all sums, so that a variance survives a large mean


@dataclass(frozen=True)
class Cell:
    """One element. `at` has its item, plane and column, and `live` fails past the end of its plane."""

    at: At
    offset: Expr
    live: Expr

    @staticmethod
    def of(rows: Rows, at: At, row: Expr, checked: bool) -> "Cell":
        within = row * lowered(rows.width) + at.column
        offset = (at.item * lowered(rows.planes) + at.plane) * lowered(rows.length) + within
        return Cell(at, offset, within < lowered(rows.length) if checked else True)

    def read(self, operand: Stage) -> Expr:
        value = operand(offset=self.offset)
        return (
            value if self.live is True else te.if_then_else(self.live, value, tirx.const(0, dtype_of(value)))
        )


class ChannelSums:
    """Two sums of term(cell, which) for each item's channels, in an order that no thread count changes.

    One launch leaves each task's sums by column, and a second adds those up into `totals`.
    """

    def __init__(self, rows: Rows, term: Callable[[Cell, Expr], Expr]) -> None:
        task, columns = Task(**rows.grid), {"which": 2, "column": rows.width}

        def task_sum(at: At) -> Expr:
            block = task.part * lowered(rows.turns) + at.turn

            def block_sum(checked: bool) -> Expr:
                cells = [
                    Cell.of(rows, at.moved(**task), block * BLOCK_ROWS + row, checked)
                    for row in range(BLOCK_ROWS)
                ]
                terms = [term(cell, at.which) for cell in cells]
                if checked:
                    zero = tirx.const(0, dtype_of(terms[0]))
                    terms = [
                        te.if_then_else(cell.live, each, zero)
                        for cell, each in zip(cells, terms, strict=True)
                    ]
                return sum(terms[1:], terms[0]).astype(WIDE)

            value = te.if_then_else(block < lowered(rows.whole_blocks), block_sum(False), block_sum(True))
            return only_if(block * BLOCK_ROWS < lowered(rows.rows), value)

        partial = memory("partial", rows.grid | columns, WIDE)
        self.running = stage("running", columns, task_sum, {"turn": rows.turns})
        self.summing = Launch(
            task, stage("result", columns, lambda at: put(partial(at, **task), self.running(at)))
        )

        plane = Task(item=rows.grid["item"], plane=rows.planes)
        period = rows.width // rows.copies
        self.columns = stage("columns", columns, lambda at: partial(at, **plane), {"part": rows.parts})
        channels = {"which": 2, "member": period}
        folded = stage(
            "folded",
            channels,
            lambda at: self.columns(at, column=at.turn * lowered(period) + at.member),
            {"turn": rows.copies},
        )
        self.totals = memory(
            "totals", {"item": rows.grid["item"], "which": 2, "channel": rows.planes * period}, WIDE
        )
        self.merging = Launch(
            plane,
            stage(
                "result",
                channels,
                lambda at: put(self.totals(at, item=plane.item, channel=plane.plane + at.member), folded(at)),
            ),
        )


def each_cell(rows: Rows, body: Callable[[Cell], Expr]) -> Launch:
    """`body` puts its values where the cell is live."""
    task, task_rows = Task(**rows.grid), rows.turns * BLOCK_ROWS

    def result(at: At) -> Expr:
        row = task.part * lowered(task_rows) + at.row
        return only_if(row < lowered(rows.rows), body(Cell.of(rows, at.moved(**task), row, rows.ragged)))

    return Launch(task, stage("result", {"row": task_rows, "column": rows.width}, result))
