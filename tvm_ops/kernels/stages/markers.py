"""The few intrinsics that computes use beside plain TE. compiler/ lowers them."""

import functools
import math
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

from tvm_ops.machine.table import LINE_BYTES
from tvm_ops.problem.sizes import Extent, Size, is_open, surely

Expr = Any  # a TVM expression, or a Python number that converts to one

PUT, STREAM, ONLY_IF = "tvm_ops.put", "tvm_ops.stream", "tvm_ops.only_if"
WITH_PRODUCERS = "tvm_ops.with_producers"  # of a condition
PREFETCH, AFTER, FETCHING = "tvm_ops.prefetch", "tvm_ops.after", "tvm_ops.fetching"
CLAIMING, ALSO_PUT, PROCEED_IF = "tvm_ops.claiming", "tvm_ops.also_put", "tvm_ops.proceed_if"
IF_THEN_ELSE = "tvm_ops.if_then_else"
DOT = "tvm_ops.dot."  # followed by the type of a word's parts
TO_BFLOAT16 = "tvm_ops.to_bfloat16"  # of a float32, as its bits
SIZE_OF_VARIABLE: dict[str, Size] = {}  # by name. The compiler binds each at the start of its kernel.


@functools.cache
def _variable(size: Size) -> Expr:
    name = f"size{len(SIZE_OF_VARIABLE)}"
    SIZE_OF_VARIABLE[name] = size
    return ir.Var(name, "int64")


def lowered(extent: Extent) -> Expr:
    """An open extent as a multiple of one variable, which spares TVM's simplifier its insides."""
    if not is_open(extent):
        return extent
    constant = extent.terms.get((), 0)
    factor = math.gcd(*(extent - constant).terms.values())
    return _variable((extent - constant) // factor) * factor + constant


def index(value: Expr) -> Expr:
    """Indices are 64-bit, since a tensor may hold more than 2^31 elements."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else lowered(value)


def at_most(value: Expr, limit: Extent, reaches: Extent) -> Expr:
    """Clamps an index that `reaches` that high, if that may be past the limit."""
    return value if surely(reaches, limit) else tirx.min(value, index(limit))


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Of indices that are not negative. TVM would test an open divisor's sign at every use."""
    if isinstance(divisor, int):
        return dividend // divisor
    return tirx.truncdiv(dividend.astype("uint64"), divisor.astype("uint64")).astype("int64")


def dtype_of(value: Expr) -> str:
    return str((value.asobject() if isinstance(value, te.TensorSlice) else value).ty.dtype)


def all_of(*conditions: Expr) -> Expr:
    """A conjunction that leaves out conditions known to hold, which are given as True."""
    kept = [_boolean(condition) for condition in conditions if condition is not True]
    return functools.reduce(tirx.And, kept) if kept else True


def _boolean(condition: Expr) -> Expr:
    return tirx.const(condition, "bool") if isinstance(condition, bool) else condition


def with_conditions_hidden(value: Expr) -> Expr:
    """To find what a stage reads, TVM would solve their inequalities, which is slow and no help."""

    def hide(call: Expr) -> Expr:
        is_branch = call.op.name.endswith(".if_then_else")
        return tirx.call_pure_extern(call.ty, IF_THEN_ELSE, *call.args) if is_branch else call

    return tvm_ffi.structural_map(value, (ir.Call, hide)) if isinstance(value, ir.Expr) else value


def put(cell: Expr, value: Expr, valid: Expr = True, streamed: Expr = False) -> Expr:
    """The body of a result stage: writes `value` to `cell`, of an operand or scratch, where `valid` holds.

    A result stage is indexed by tile like the stages before it, and owns no memory. Add two puts to
    write two cells. Where `streamed` holds it bypasses the caches: do that only for whole lines in order.
    """
    if streamed is not False:
        value = tirx.call_pure_extern(dtype_of(value), STREAM, value, _boolean(streamed))
    return tirx.call_pure_extern("int32", PUT, cell, value, _boolean(valid))


def also_put(cell: Expr, stored: Expr, valid: Expr, value: Expr) -> Expr:
    """`value`, whose statement first writes `stored` to `cell` where `valid` holds."""
    return tirx.call_pure_extern(dtype_of(value), ALSO_PUT, cell, stored, _boolean(valid), value)


def following(earlier: Any, value: Expr) -> Expr:
    """`value`, made a consumer of a stage that it does not read, so that it comes later."""
    return tirx.call_pure_extern(dtype_of(value), AFTER, earlier(dict.fromkeys(earlier.axes, 0)), value)


def outgrows(nbytes: Extent, capacity: int, row_bytes: Extent = 0) -> Expr:
    """The `streamed` of a plan that streams: at an open size, only while the result is that large and its
    rows are whole lines."""
    if is_open(row_bytes):
        return in_whole_lines(row_bytes, nbytes, capacity)
    return index(nbytes) > capacity if is_open(nbytes) else True


def in_whole_lines(row_bytes: Extent, nbytes: Extent, capacity: int) -> Expr:
    """The `streamed` of a result that is written a row at a time."""
    return tirx.And(tirx.EQ(index(row_bytes) % LINE_BYTES, index(0)), index(nbytes) > capacity)


def with_producers(needed: Expr) -> Expr:
    """A condition for `only_if` that also skips the stages that are placed under the same loop.

    It must read no stage. It may round an axis down, and is then tested once for each step of that.
    """
    return needed if needed is True else tirx.call_pure_extern("bool", WITH_PRODUCERS, needed)


def only_if(needed: Expr, value: Expr) -> Expr:
    """`value`, whose statement is skipped where `needed` fails: a sum drops the term, a stage leaves the
    cell undefined. `needed` must not vary across vector lanes. It is tested as far out as it can be."""
    return (
        value if needed is True else tirx.call_pure_extern(dtype_of(value), ONLY_IF, _boolean(needed), value)
    )
