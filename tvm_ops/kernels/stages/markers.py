"""The few intrinsics that computes use beside plain TE. compiler/ lowers them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

Expr = Any  # a TVM expression, or a Python number that converts to one
Tensor = Any

PUT, STREAM, ONLY_IF = "tvm_ops.put", "tvm_ops.stream", "tvm_ops.only_if"
PREFETCH, AFTER = "tvm_ops.prefetch", "tvm_ops.after"
DOT = "tvm_ops.dot."  # followed by the type of a word's parts
STATUS, WHOLE = "status", "tvm_ops.whole"


def index(value: Expr) -> Expr:
    """Indices are 64-bit, since a tensor may hold more than 2^31 elements."""
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def dtype_of(value: Expr) -> str:
    return str((value.asobject() if isinstance(value, te.TensorSlice) else value).ty.dtype)


def all_of(*conditions: Expr) -> Expr:
    """A conjunction that leaves out conditions known to hold, which are given as True."""
    kept = [tirx.const(c, "bool") if isinstance(c, bool) else c for c in conditions if c is not True]
    return functools.reduce(tirx.And, kept) if kept else True


def _boolean(condition: Expr) -> Expr:
    return tirx.const(condition, "bool") if isinstance(condition, bool) else condition


def stage(name: str, shape: Sequence[int], body: Callable[..., Expr], whole: int = 0) -> Tensor:
    """te.compute with 64-bit indices. `body` may take them as *args.

    Wherever the stage is placed, its last `whole` axes are computed in full, even if its consumers read
    only part of them. That keeps them a multiple of the vector width.
    """

    def indexed(*indices: Expr) -> Expr:
        return body(*indices)

    named = [p.name for p in inspect.signature(body).parameters.values() if p.kind != p.VAR_POSITIONAL]
    names = [*named, *(f"i{position}" for position in range(len(named), len(shape)))][: len(shape)]
    extents = [index(extent) for extent in shape]
    return te.compute(
        extents, indexed, name=name, varargs_names=names, attrs={WHOLE: whole} if whole else None
    )


def over(extent: int, name: str = "r") -> Expr:
    """A 64-bit reduction axis."""
    return te.reduce_axis((index(0), index(extent)), name=name)


def put(cell: Expr, value: Expr, valid: Expr = True, stream: bool = False) -> Expr:
    """The body of a result stage: writes `value` to `cell`, an element of an operand, where `valid` holds.

    A result stage is indexed by tile like the stages before it, and owns no memory. Add two puts to
    write two operands. `stream` bypasses the caches: use it only to write whole lines in order.
    """
    return tirx.call_pure_extern("int32", STREAM if stream else PUT, cell, value, _boolean(valid))


def only_if(needed: Expr, value: Expr) -> Expr:
    """`value`, whose statement is skipped where `needed` fails: a sum drops the term, a stage leaves the
    cell undefined. `needed` must not vary across vector lanes. It is tested as far out as it can be."""
    return (
        value if needed is True else tirx.call_pure_extern(dtype_of(value), ONLY_IF, _boolean(needed), value)
    )


def status_word() -> Tensor:
    """An extra last operand, for a function that reports non-finite values."""
    return te.placeholder((1,), "int32", name=STATUS)


def report_non_finite(status: Tensor, value: Expr, valid: Expr = True) -> Expr:
    """A put that sets `status` where `value` is NaN or infinite."""
    # Tested on the bits, because the simplifier rewrites float comparisons as if NaN did not exist.
    bits, exponent = ("int64", 0x7FF << 52) if dtype_of(value) == "float64" else ("int32", 0xFF << 23)
    mask = tirx.IntImm(bits, exponent)
    return put(
        status[0], tirx.const(1, "int32"), all_of(valid, tirx.EQ(tirx.reinterpret(bits, value) & mask, mask))
    )
