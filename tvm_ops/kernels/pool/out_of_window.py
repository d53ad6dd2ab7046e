"""Indices outside their windows, which a gather never meets.

Their gradient goes to the cell that they name, as in PyTorch. A gather's check marks that there is one, and
the kernel then ends by scattering every window. No forward pass makes such an index, so this is not tuned.
"""

import math

from tvm import tirx

from tvm_ops.kernels.pool.reducers import occupied
from tvm_ops.kernels.stages.axes import At, Task, memory, stage, unflatten_unsigned
from tvm_ops.kernels.stages.launch import Launch
from tvm_ops.kernels.stages.markers import Expr, all_of, index, lowered, only_if, put
from tvm_ops.kernels.stages.status import report
from tvm_ops.kernels.stages.views import View
from tvm_ops.kernels.tiled.tiling import in_one_row
from tvm_ops.problem.pool import Pooling
from tvm_ops.problem.sizes import ceil_div, smaller
from tvm_ops.problem.status import Status

_BLOCK_CELLS = 1 << 17  # of a 16-bit gradient, which is summed in float32
_CLEAR, _ADD, _WRITE = range(3)
_mark = memory("out_of_window", {"word": 1}, "int32")


def flag_out_of_window(where: Expr) -> Expr:
    """A put, to add to a result stage's others."""
    return put(_mark(word=0), tirx.const(1, "int32"), where)


def with_scatter_fallback(problem: Pooling, gathers: list[Launch]) -> list[Launch]:
    """The two further launches have one task each, and so start no threads."""
    unmarked = stage("unmarked", {"word": 1}, lambda at: put(_mark(at), tirx.const(0, "int32")))
    return [Launch(Task(), unmarked), *gathers, _scatter(problem)]


def _scatter(problem: Pooling) -> Launch:
    grad_y, indices, grad_x = (View.of(in_one_row(each)) for each in (*problem.inputs, *problem.outputs))
    cells, windows = map(math.prod, problem.sizes)
    in_place = problem.x_dtype in ("float32", "float64")
    dtype, block = (problem.x_dtype, cells) if in_place else ("float32", smaller(cells, _BLOCK_CELLS))
    sums = memory("scattered_sums", {"cell": block}, dtype)

    def step(at: At) -> Expr:
        def place(position: Expr) -> list[Expr]:
            return [at.item, at.channel, 0, 0, position]

        def total(cell: Expr) -> Expr:
            return grad_x.cell(place(cell)) if in_place else sums(cell=cell - first)

        def in_block(cell: Expr) -> Expr:
            length = tirx.min(index(block), index(cells) - first)
            return tirx.reinterpret("uint64", cell - first) < length.astype("uint64")

        first, window = at.block * lowered(block), tirx.min(at.step, index(windows - 1))
        own, named = first + at.step, indices.cell(place(window))
        adds = all_of(
            tirx.EQ(at.phase, index(_ADD)),
            at.step < lowered(windows),
            *occupied(problem, unflatten_unsigned(window, problem.sizes[1])),
        )
        outside = tirx.reinterpret("uint64", named) >= index(cells).astype("uint64")
        puts = (
            put(total(own), tirx.const(0, dtype), all_of(tirx.EQ(at.phase, index(_CLEAR)), in_block(own)))
            + put(
                total(named), total(named) + grad_y.read(place(window), dtype), all_of(adds, in_block(named))
            )
            + report(Status.INDEX_OUT_OF_RANGE, all_of(adds, outside))
        )
        if not in_place:
            puts += grad_x.write(
                place(own), total(own), all_of(tirx.EQ(at.phase, index(_WRITE)), in_block(own))
            )
        return only_if(_mark(word=0) > 0, puts)

    axes = {
        "item": problem.batch,
        "channel": problem.channels,
        "block": 1 if in_place else ceil_div(cells, _BLOCK_CELLS),
    }
    steps = {"phase": _WRITE if in_place else _WRITE + 1, "step": block + windows - smaller(block, windows)}
    return Launch(Task(), stage("scattered", axes | steps, step))
