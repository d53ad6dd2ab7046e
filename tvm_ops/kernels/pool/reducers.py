"""How a window's cells become one value: a maximum that keeps NaN, and an average's divisor."""

import math
from collections.abc import Sequence

from tvm import te, tirx

from tvm_ops.kernels.stages.markers import Expr, index, lowered
from tvm_ops.kernels.tiled.windows import Adaptive, Sliding, forward_windows
from tvm_ops.problem.pool import Pool, Pooling
from tvm_ops.problem.sizes import Extent, surely


def nan_or_larger(best: Expr, value: Expr) -> Expr:
    """The hardware's maximum keeps a NaN only in its second operand. All bits set are a NaN too."""
    bits = f"int{value.ty.dtype.bits}"
    if_nan = tirx.Select(tirx.isnan(value), tirx.const(-1, bits), tirx.const(0, bits))
    return tirx.reinterpret(value.ty.dtype, tirx.reinterpret(bits, tirx.Max(value, best)) | if_nan)


maximum = te.comm_reducer(nan_or_larger, lambda dtype: tirx.const(-math.inf, dtype))


def taps_within(window: Sliding, position: Expr, low: int, high: Extent) -> Expr:
    """How many taps fall in range(low, high). It may come out negative for none."""
    start, gap = window.cell(position, 0), window.axis.dilation
    end = index(high)
    if surely(high, 2**30):
        start, end = start.astype("int32"), end.astype("int32")  # AVX2 has no 64-bit minimum
    return tirx.min((end - start + gap - 1) // gap, window.taps) - tirx.max((low - start + gap - 1) // gap, 0)


def occupied(problem: Pooling, at: Sequence[Expr]) -> list[Expr]:
    """The conditions under which the window at (d, h, w) holds a cell."""
    return [
        taps_within(window, position, 0, window.size) > 0
        for window, position in zip(forward_windows(problem)[1:], at, strict=True)
        if isinstance(window, Sliding) and window.may_be_empty
    ]


def divisor_factors(problem: Pooling, at: Sequence[Expr]) -> list[Expr]:
    """The factors of an average's divisor. Those that are the same for every window are integers."""
    if isinstance(problem, Pool) and problem.divisor is not None:
        return [problem.divisor]
    after = problem.counted_after if isinstance(problem, Pool) else None
    counts = []
    for axis, window in enumerate(forward_windows(problem, lowered)[1:]):
        if isinstance(window, Adaptive):
            counts.append(
                index(window.length(at[axis])).astype("int32" if surely(window.size, 2**31 - 1) else "int64")
            )
        elif isinstance(window, Sliding):
            low, high = (-window.axis.before, window.size + after[axis]) if after else (0, window.size)
            full = low <= window.cell(0, 0) and surely(window.cell(window.out - 1, window.taps - 1), high - 1)
            counts.append(window.taps if full else tirx.max(taps_within(window, at[axis], low, high), 1))
    return counts


def divisor(problem: Pooling, at: Sequence[Expr], dtype: str) -> Expr:
    return math.prod(tirx.convert(count).astype(dtype) for count in divisor_factors(problem, at))
