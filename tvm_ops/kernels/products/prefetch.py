"""Fetches the next head's tokens while this one's exponentials are worked out.

A head's part of a token is too short, and too far from the next, for the CPU to foresee.
"""

from collections.abc import Mapping

from tvm import tirx

from tvm_ops.kernels.products.matrices import Matrix
from tvm_ops.kernels.products.tiling import AttentionTiling
from tvm_ops.kernels.stages.axes import At, Axes, Stage, Task, stage
from tvm_ops.kernels.stages.markers import Expr, index, only_if
from tvm_ops.kernels.stages.prefetch import prefetch
from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.products import Attention
from tvm_ops.problem.sizes import ceil_div, smaller

_MOST_CHANNELS = 64  # of a token


def next_head(
    problem: Attention, tiling: AttentionTiling, task: Task, matrices: Mapping[str, Matrix], slots: Axes
) -> Stage:
    """One token for each group of keys. Where several tasks share a head, each has work enough without."""
    batch, carry = list[Expr](), index(1)
    for axis, extent in reversed(tiling.matrices.items()):
        wraps = task[axis] + carry >= index(extent)
        batch.insert(0, tirx.Select(wraps, index(0), task[axis] + carry))
        carry = wraps.astype("int64")
    widths = dict.fromkeys("qk", problem.width) | dict.fromkeys("vy", problem.value_width)
    tokens = smaller(problem.queries, problem.keys) * (1 // tiling.grid["part"])

    def fetch(at: At) -> Expr:
        token = (
            at.tile * index(ceil_div(problem.keys, tiling.key_group)) + at.block * slots["group"] + at.group
        )
        first, *others = (
            prefetch(matrices[name].moved(batch).cell(token, channel))
            for name, width in widths.items()
            for channel in range(0, min(width, _MOST_CHANNELS), LINE_BYTES // 4)
        )
        return only_if(token < index(tokens), sum(others, first))

    return stage("prefetch", slots, fetch)
