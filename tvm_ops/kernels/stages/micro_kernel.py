"""The one inner product: a tile of sums that stays in registers. schedules/loops.py has its loops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tvm_ops.kernels.stages.axes import At, Axes, Stage, stage
from tvm_ops.kernels.stages.markers import Expr, all_of, only_if
from tvm_ops.kernels.stages.packing import multiply
from tvm_ops.kernels.stages.prefetch import after
from tvm_ops.kernels.stages.word import Word


class RegisterTile(Protocol):
    rows: int
    columns: int
    lanes: int


class Factors(NamedTuple):
    """Two words, and the conditions under which their product is a term of the sum."""

    left: Expr
    right: Expr
    needed: Sequence[Expr] = ()


def micro_kernel(
    outer: Axes, tile: RegisterTile, over: Axes, word: Word, factors: Callable[[At], Factors],
    fetches: Sequence[Stage] = (), name: str = "sums",
) -> Stage:  # fmt: skip
    """A stage of sums, indexed (outer..., row, column, lane). `fetches` go with its steps."""

    def term(at: At) -> Expr:
        left, right, needed = factors(at)
        return only_if(all_of(*needed), after(fetches, at, multiply(word, left, right)))

    axes = outer | {"row": tile.rows, "column": tile.columns, "lane": tile.lanes}
    return stage(name, axes, term, over, whole_from="row")
