"""How the result of a copy is cut into blocks, one for each task."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm_ops.problem.copies import Pad, StridedCopy
from tvm_ops.problem.sizes import Extent, ceil_div, is_open, larger, smaller

_TASK_CELLS = 8192
_CROSSING_CELLS = 32  # along a row, where each comes from a line of its own


class Blocks:
    """`order` lists the axes from the outermost loop, and a vector goes along the last."""

    def __init__(self, shape: Sequence[Extent], lanes: int, contiguous: int | None = None) -> None:
        """`contiguous` is the axis that x is best read along, if that is not the last."""
        self.shape, last = shape, len(shape) - 1
        inner = [last] if contiguous is None else [contiguous, last]
        self.order = [axis for axis in range(last) if axis not in inner] + inner
        self.lanes = lanes if is_open(shape[-1]) else min(lanes, shape[-1])
        longest = _TASK_CELLS if contiguous is None else _CROSSING_CELLS
        self.vectors = smaller(ceil_div(shape[-1], self.lanes), ceil_div(longest, self.lanes))
        self.sizes = {last: self.vectors * self.lanes}
        room = larger(_TASK_CELLS // self.sizes[last], 1)
        for axis in reversed(self.order[:-1]):
            self.sizes[axis] = smaller(shape[axis], room)
            room = larger(room // self.sizes[axis], 1)
        self.grid = {f"block{axis}": ceil_div(shape[axis], self.sizes[axis]) for axis in self.order}


def contiguous_axis(problem: StridedCopy) -> int | None:
    """That of a transposition."""
    near = [axis for axis, stride in enumerate(problem.strides) if stride in (1, -1)]
    last = problem.strides[-1]
    return near[-1] if near and (is_open(last) or abs(last) > 4) else None


def with_long_rows(problem: Pad) -> Pad:
    """Joins the last axes that stay as they are. A constant pads them along with the axis before them."""
    kept = max(problem.changed_axes - (problem.mode == "constant"), 0)
    if kept == len(problem.shape):
        return problem
    shape, out = ((*sizes[:kept], math.prod(sizes[kept:])) for sizes in (problem.shape, problem.out))
    before = (*problem.before[:kept], problem.before[kept] * math.prod(problem.shape[kept + 1 :]))
    return replace(problem, shape=shape, out=out, before=before)
