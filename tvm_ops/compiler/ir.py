"""Small helpers for reading and writing TIR."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from tvm_ops.kernels.stages.markers import dtype_of

Node = Any


def apply(function: Node, *passes: Any) -> Node:
    module = tvm.IRModule({"main": function})
    for transform in passes:
        module = transform(module)
    return module["main"]


def lanes_of(expr: Node) -> int:
    return int(expr.ty.dtype.lanes)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def uses(node: Node, variable: Node) -> bool:
    def stop_at(found: Node) -> Any:
        return tvm_ffi.VisitInterrupt(True) if found.same_as(variable) else None

    return tvm_ffi.structural_walk(node, (ir.Var, stop_at)) is not None


def substitute(node: Node, variable: Node, value: Any) -> Node:
    value = tirx.IntImm(dtype_of(variable), value) if isinstance(value, int) else value
    return tvm_ffi.structural_map(node, (ir.Var, lambda found: value if found.same_as(variable) else found))


def conjuncts(condition: Node) -> list[Node]:
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [] if isinstance(condition, tirx.IntImm) and condition.value else [condition]


def guarded(conditions: Sequence[Node], body: Node, otherwise: Node = None) -> Node:
    return tirx.IfThenElse(tirx.all(*conditions), body, otherwise) if conditions else body


def sequence(statements: Sequence[Node]) -> Node:
    flat = [part for statement in statements for part in tirx.stmt_list(statement)]
    return flat[0] if len(flat) == 1 else tirx.SeqStmt(flat)


def is_call(expr: Node, operator: str) -> bool:
    return isinstance(expr, ir.Call) and expr.op.name.rpartition(".")[2] == operator


def marker_name(expr: Node) -> str | None:
    """Which of kernels/stages/markers.py's intrinsics this is, if any."""
    return str(expr.args[0].value) if is_call(expr, "call_pure_extern") else None


def ramp(base: Node, lanes: int) -> Node:
    return base if lanes == 1 else tirx.Ramp(base, tirx.IntImm(dtype_of(base), 1), lanes)


def shuffle(vectors: Sequence[Node], picks: Sequence[int]) -> Node:
    return tirx.Shuffle(list(vectors), [tirx.IntImm("int32", pick) for pick in picks])
