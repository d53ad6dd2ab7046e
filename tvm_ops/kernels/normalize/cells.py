"""Sums and maps over memory cut into Rows."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

from tvm_ops.kernels.normalize.tiling import BLOCK_ROWS, Rows
from tvm_ops.kernels.stages.markers import Expr, Tensor, dtype_of, only_if, over, stage


@dataclass(frozen=True)
class Cell:
    """One element. `live` fails past the end of its plane."""

    plane: Expr
    column: Expr
    within: Expr  # its plane
    offset: Expr  # in the whole operand
    live: Expr

    def read(self, tensor: Tensor) -> Expr:
        value = tensor[self.offset]
        return value if self.live is True else te.if_then_else(self.live, value, tirx.const(0, tensor.dtype))


def _cell(rows: Rows, plane: Expr, row: Expr, column: Expr, checked: bool) -> Cell:
    within = row * rows.width + column
    return Cell(
        plane, column, within, plane * rows.length + within, within < rows.length if checked else True
    )


def column_sums(rows: Rows, count: int, term: Callable[[Cell, Expr], Expr], dtype: str) -> Tensor:
    """[plane, which, column]: the sums of term(cell, which), in an order that no thread count changes."""
    turn, part = over(rows.turns, "turn"), over(rows.parts, "part")

    def task_sum(plane: Expr, task: Expr, which: Expr, column: Expr) -> Expr:
        block = task * rows.turns + turn

        def block_sum(checked: bool) -> Expr:
            cells = [
                _cell(rows, plane, block * BLOCK_ROWS + row, column, checked) for row in range(BLOCK_ROWS)
            ]
            terms = [term(cell, which) for cell in cells]
            if checked:
                zero = tirx.const(0, dtype_of(terms[0]))
                terms = [
                    te.if_then_else(cell.live, each, zero) for cell, each in zip(cells, terms, strict=True)
                ]
            return sum(terms[1:], terms[0]).astype(dtype)

        value = block_sum(False)
        if rows.length % rows.block:
            value = te.if_then_else(block < rows.length // rows.block, value, block_sum(True))
        return te.sum(only_if(block * rows.block < rows.length, value), axis=turn)

    shape = (rows.planes, rows.parts, count, rows.width)
    running = stage("running", shape, task_sum)
    partial = stage("partial", shape, lambda *at: running[at])
    return stage(
        "columns",
        (rows.planes, count, rows.width),
        lambda plane, which, column: te.sum(partial[plane, part, which, column], axis=part),
    )


def each_cell(rows: Rows, body: Callable[[Cell], Expr]) -> Tensor:
    """The result stage "cells". `body` puts its values where the cell is live."""
    task_rows = rows.turns * BLOCK_ROWS

    def at(plane: Expr, task: Expr, step: Expr, column: Expr) -> Expr:
        row = task * task_rows + step
        cell = _cell(rows, plane, row, column, rows.length % rows.width != 0)
        return only_if(row * rows.width < rows.length, body(cell))

    return stage("cells", (rows.planes, rows.parts, task_rows, rows.width), at)
