"""The problems that oneDNN cannot express, or would answer differently from our own kernels."""

from tvm_ops.dnnl import library
from tvm_ops.dnnl.recipe import DTYPES, trailing_padding
from tvm_ops.problem.base import CHANNEL_BLOCKS, Axis, Problem
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pool

# oneDNN keeps one running float32 sum per weight. On positive data its error is 3e-5 at this many terms
# and 2e-4 at four times as many, against our bound of 5e-5.
MAX_GRADIENT_TERMS = 2**18
_EXACT_IN_FLOAT32 = 2**24


def difference(problem: Problem) -> str | None:
    if not isinstance(problem, Conv | Pool | Lrn):
        return f"oneDNN is used for conv, deconv, max and average pooling and LRN, not for {problem.op}"
    if isinstance(problem, Pool) and problem.indices:
        return "oneDNN keeps the positions of maxima in an opaque workspace, and has no indices"
    for operand in (*problem.inputs, *problem.outputs):
        if operand.dtype not in DTYPES:
            return f"oneDNN has no {operand.dtype} on CPUs"
        if operand.layout in CHANNEL_BLOCKS and operand.shape[1] % CHANNEL_BLOCKS[operand.layout]:
            return f"oneDNN would touch the unused lanes of {operand.shape[1]} channels in {operand.layout}"
    if isinstance(problem, Lrn):
        return "oneDNN's LRN window has an odd size" if problem.before != problem.after else None
    if any(axis.before < 0 for axis in problem.axes):
        return "oneDNN has no negative padding"
    return _conv(problem) if isinstance(problem, Conv) else _pool(problem)


def _conv(problem: Conv) -> str | None:
    if problem.contraction == "weights":
        terms = problem.y.elements // problem.filters
        if terms > MAX_GRADIENT_TERMS:
            return f"oneDNN's running sum of {terms} terms is too inexact; the limit is {MAX_GRADIENT_TERMS}"
    if problem.sum_dtype != "int32":
        return None
    if not library.uses_vnni():
        return "without VNNI, oneDNN's 8-bit products saturate or are rounded"
    result = problem.outputs[0]
    largest_sum = problem.weight.elements // result.shape[1] * 255 * 128
    if result.dtype == "int32" and (largest_sum > _EXACT_IN_FLOAT32 or problem.bias_dtype == "int32"):
        return "oneDNN passes int32 results through float32, which rounds those above 2**24"
    return None


def _pool(problem: Pool) -> str | None:
    if problem.kind == "lp":
        return "oneDNN has no Lp pooling"
    if problem.divisor is not None:
        return "oneDNN has no divisor_override"
    if any(_has_empty_window(axis) for axis in problem.axes):
        return "a window holds only padding, for which oneDNN defines no result"
    counted = zip(problem.axes, problem.counted_after or (), strict=False)
    if any(trailing_padding(axis) > after for axis, after in counted):
        return "oneDNN would count the cells that ceil_mode adds past the padding"
    if problem.backward and problem.x_dtype != "float32" and any(a.reach > a.stride for a in problem.axes):
        return f"oneDNN may add the gradients of overlapping windows in {problem.x_dtype}"
    return None


def _has_empty_window(axis: Axis) -> bool:
    """A window that starts inside x is never empty, so only the leading ones and the last can be."""
    leading = range(-axis.before, min(0, axis.out * axis.stride - axis.before), axis.stride)
    return (axis.out - 1) * axis.stride - axis.before >= axis.size or any(
        start + axis.reach <= 0 or start % axis.dilation >= axis.size for start in leading
    )
