"""Gives each buffer one axis.

TVM's pass simplifies an index as a map of loop variables. Where it divides one variable at two offsets, as in
((i + a) % 5 + b) % 5, it uses the larger offset for both. So that pass is shown no division.
The conditions that stages hide come back with them.
"""

import tvm_ffi
from tvm import ir, tirx

from tvm_ops.compiler.ir import Node, apply, marker_name
from tvm_ops.kernels.stages.markers import IF_THEN_ELSE, dtype_of

_HIDDEN = "tvm_ops.hidden"


def flattened(function: Node) -> Node:
    def hide(division: Node) -> Node:
        return tirx.call_pure_extern(dtype_of(division), _HIDDEN, division)

    def show(call: Node) -> Node:
        name = marker_name(call)
        if name == IF_THEN_ELSE:
            return tirx.if_then_else(*call.args[1:])
        return call.args[1] if name == _HIDDEN else call

    hidden = tvm_ffi.structural_map(function.body, [(tirx.FloorDiv, hide), (tirx.FloorMod, hide)])
    function = apply(function.with_body(hidden), tirx.transform.FlattenBuffer())
    return function.with_body(tvm_ffi.structural_map(function.body, (ir.Call, show)))
