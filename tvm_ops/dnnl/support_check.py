"""What oneDNN can take and answers as our own kernels do. Whatever is not listed here is declined."""

import dataclasses
import math
from typing import Any

from tvm_ops.dnnl import library
from tvm_ops.dnnl.descriptor import DTYPES, trailing_padding
from tvm_ops.problem.base import CHANNEL_BLOCKS, Axis, Operand, Problem
from tvm_ops.problem.channelwise import Lrn
from tvm_ops.problem.conv import Conv
from tvm_ops.problem.pool import Pool
from tvm_ops.problem.sizes import round_up

# oneDNN keeps one running float32 sum per weight. On positive data its error is 3e-5 at this many terms
# and 2e-4 at four times as many, against our bound of 5e-5.
MAX_GRADIENT_TERMS = 2**18
# Its x86 kernels hold sizes and byte offsets in C ints, and only the later 3.x releases check them.
MAX_BYTES = 2**31 - 1
_WIDEST_BLOCK, _WIDEST_ITEM = 16, 4
_EXACT_IN_FLOAT32 = 2**24
_MOST_STRIDED_TAPS = 64  # compiled in 2 s, and 256 in 17 s
_LONGEST_ROW_PAST_X = 2**14  # planned in a tenth of a second

# The fields that a descriptor expresses. Any other must be at its default.
_CONV_FIELDS = (
    "contraction batch channels filters axes groups x_layout y_layout weight_layout"
    " x_dtype y_dtype weight_dtype epilogue"
)
_POOL_FIELDS = "kind batch channels axes counted_after backward layout x_dtype y_dtype"
_LRN_FIELDS = "batch channels size before after alpha beta bias backward layout dtype out_dtype"


def objection(problem: Problem) -> str | None:
    """Why oneDNN must not be given this problem, or None if it may be asked for a primitive."""
    match problem:
        case Conv():
            reason = _conv(problem) or _unknown_field(problem, _CONV_FIELDS)
        case Pool():
            reason = _pool(problem) or _unknown_field(problem, _POOL_FIELDS)
        case Lrn():
            reason = _lrn(problem) or _unknown_field(problem, _LRN_FIELDS)
        case _:
            return f"oneDNN is used for conv, deconv, max and average pooling and LRN, not for {problem.op}"
    return reason or next(filter(None, map(_operand, (*problem.inputs, *problem.outputs))), None)


def _unknown_field(described: Any, known: str) -> str | None:
    for field in dataclasses.fields(described):
        value = getattr(described, field.name)
        if field.name not in known.split() and value != field.default:
            return f"oneDNN has no {field.name}, which is {value!r} here"
    return None


def _operand(operand: Operand) -> str | None:
    if operand.dtype not in DTYPES:
        return f"oneDNN has no {operand.dtype} on CPUs"
    if operand.layout in CHANNEL_BLOCKS and operand.shape[1] % CHANNEL_BLOCKS[operand.layout]:
        return f"oneDNN would touch the unused lanes of {operand.shape[1]} channels in {operand.layout}"
    return _too_large(operand.name, operand.shape, blocked=(0, 1) if "O" in operand.layout else (1,))


def _too_large(name: str, shape: tuple[int, ...], blocked: tuple[int, ...]) -> str | None:
    """Counts the largest copy that oneDNN may make: in 32 bits, with the `blocked` axes filled up."""
    filled = (round_up(size, _WIDEST_BLOCK) if axis in blocked else size for axis, size in enumerate(shape))
    nbytes = _WIDEST_ITEM * math.prod(filled)
    if nbytes <= MAX_BYTES:
        return None
    return f"oneDNN's offsets end at 2 GiB, and its copy of {name} may take {nbytes / 2**30:.1f} GiB"


def _windows(problem: Conv | Pool) -> str | None:
    for axis in problem.axes:
        if unknown := _unknown_field(axis, "size out kernel stride dilation before"):
            return unknown
        if axis.before < 0:
            return "oneDNN has no negative padding"
    padded = (axis.before + axis.size + trailing_padding(axis) for axis in problem.axes)
    return _too_large("x", (problem.batch, problem.channels, *padded), blocked=(1,))


def _conv(problem: Conv) -> str | None:
    if unknown := _unknown_field(problem.epilogue, "bias_dtype scaled activation"):
        return unknown
    if (activation := problem.epilogue.activation) and activation.slope is None:
        return f"oneDNN is used with ReLU and leaky ReLU, not with {activation.kind}"
    if reason := _windows(problem):
        return reason
    if problem.contraction == "weights":
        terms = problem.y.elements // problem.filters
        if terms > MAX_GRADIENT_TERMS:
            return f"oneDNN's running sum of {terms} terms is too inexact; the limit is {MAX_GRADIENT_TERMS}"
        if problem.x_dtype == "bfloat16" and not _has_ample_rows(problem.axes):
            return "oneDNN's bfloat16 weight gradient strays outside x where few windows fit in it"
    row = problem.axes[-1]
    if problem.contraction == "data" and row.stride > 1 and row.kernel > _MOST_STRIDED_TAPS:
        return f"oneDNN compiles at length, and cannot be stopped, for {row.kernel} taps under a stride"
    if row.out > _LONGEST_ROW_PAST_X and _has_empty_window(row):
        return "oneDNN plans for seconds, and cannot be stopped, where a long row has windows of only padding"
    if problem.sum_dtype != "int32":
        return None
    if not library.uses_vnni():
        return "without VNNI, oneDNN's 8-bit products saturate or are rounded"
    result = problem.outputs[0]
    largest_sum = problem.weight.elements // result.shape[1] * 255 * 128
    if result.dtype == "int32" and (
        largest_sum > _EXACT_IN_FLOAT32 or problem.epilogue.bias_dtype == "int32"
    ):
        return "oneDNN passes int32 results through float32, which rounds those above 2**24"
    return None


def _has_ample_rows(axes: tuple[Axis, ...]) -> bool:
    """Found by random problems under guard pages: oneDNN 3.2 itself accepts the others too."""
    row = axes[-1]
    return all(axis.reach <= axis.size for axis in axes) and (
        row.stride == 1 or (row.stride == 2 and row.out >= 4)
    )


def _pool(problem: Pool) -> str | None:
    if reason := _windows(problem):
        return reason
    if problem.kind not in ("max", "avg"):
        return f"oneDNN has no {problem.kind.title()} pooling"
    if any(_has_empty_window(axis) for axis in problem.axes):
        return "a window holds only padding, for which oneDNN defines no result"
    counted = zip(problem.axes, problem.counted_after or (), strict=False)
    if any(trailing_padding(axis) > after for axis, after in counted):
        return "oneDNN would count the cells that ceil_mode adds past the padding"
    if problem.backward and problem.x_dtype != "float32" and any(a.reach > a.stride for a in problem.axes):
        return f"oneDNN may add the gradients of overlapping windows in {problem.x_dtype}"
    return None


def _lrn(problem: Lrn) -> str | None:
    if problem.before != problem.after:
        return "oneDNN's LRN window has an odd size"
    if problem.before == 0:
        return "oneDNN's LRN needs a window of three or more: its AVX-512 gradient crashes on one"
    if problem.backward and problem.dtype != "float32":
        return f"oneDNN's LRN gradient rounds its intermediate values to {problem.dtype}"
    if problem.backward and problem.layout == "NDHWC" and problem.before > 2:
        return "with channels last, oneDNN's AVX-512 LRN gradient is wrong for windows of more than five"
    return None


def _has_empty_window(axis: Axis) -> bool:
    """A window that starts inside x is never empty, so only the leading ones and the last can be."""
    leading = range(-axis.before, min(0, axis.out * axis.stride - axis.before), axis.stride)
    return (axis.out - 1) * axis.stride - axis.before >= axis.size or any(
        start + axis.reach <= 0 or start % axis.dilation >= axis.size for start in leading
    )
