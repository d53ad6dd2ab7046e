"""A scheduled function in, an LLVM module out: a C function of plain pointers that allocates nothing."""

import math
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from tvm_ops.compiler.guards import lower_guards
from tvm_ops.compiler.intrinsics import Library
from tvm_ops.compiler.ir import Node, sequence
from tvm_ops.compiler.vectorize import vectorize
from tvm_ops.kernels.stages.markers import STATUS
from tvm_ops.machine.table import LINE_BYTES, Machine
from tvm_ops.problem.sizes import round_up

_STACK_BYTES = 2048  # every vector register; LLVM promotes such a buffer only if it is on the stack
# Schedules decide what is unrolled and vectorised. LLVM would unroll a short sum over taps, share its
# loads, and spill the register tile to make room for them.
_LLVM_OPTIONS = ["-unroll-threshold-aggressive:uint=50", "-vectorize-loops:bool=false"]


@dataclass(frozen=True)
class Lowered:
    module: Any
    operand_bytes: tuple[int, ...]
    takes_status: bool
    shared_bytes: int
    thread_bytes: int


def _bytes(buffer: Node) -> int:
    return math.prod(int(extent) for extent in buffer.shape) * buffer.dtype.itemsize


def _apply(function: Node, *passes: Any) -> Node:
    module = tvm.IRModule({"main": function})
    for transform in passes:
        module = transform(module)
    return module["main"]


def _collapse_parallel(loop: Node) -> Node:
    """Fuses a perfect nest of parallel loops into one."""
    nest = []
    while isinstance(loop, tirx.For) and loop.kind == tirx.ForKind.PARALLEL:
        nest.append(loop)
        loop = loop.body
    task, tasks, bindings = ir.Var("task", "int64"), 1, []
    for level in reversed(nest):
        bindings.append(tirx.Bind(level.loop_var, task // tasks % level.extent))
        tasks *= int(level.extent)
    first, extent = tirx.IntImm("int64", 0), tirx.IntImm("int64", tasks)
    return tirx.For(task, first, extent, tirx.ForKind.PARALLEL, sequence([*bindings, loop]))


def _place_scratch(body: Node) -> tuple[Node, int, int]:
    """Gives every large buffer a fixed offset in the shared scratch or in its thread's."""
    used = {"shared": 0, "thread": 0}
    scope = ["shared"]

    def allocate(statement: Node, _: Node) -> Node:
        buffer, size = statement.buffer, _bytes(statement.buffer)
        if size <= _STACK_BYTES:
            return statement
        offset = tirx.IntImm("int64", used[scope[-1]])
        used[scope[-1]] += round_up(size, LINE_BYTES)
        pointer = tirx.call_pure_extern("handle", f"tvm_ops_{scope[-1]}_scratch", offset)
        return tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, pointer))

    def descend(loop: Node, mutator: Node) -> Node:
        if loop.kind != tirx.ForKind.PARALLEL:
            return mutator.default_mutate(loop)
        scope.append("thread")
        loop = mutator.default_mutate(_collapse_parallel(loop))
        scope.pop()
        return loop

    body = tvm_ffi.structural_mutate(body, [(tirx.AllocBuffer, allocate), (tirx.For, descend)])
    return body, used["shared"], used["thread"]


def _with_pointers(function: Node, operands: list[Node], body: Node) -> Node:
    """Takes the operands as pointers of no particular alignment, and drops the result stages' buffers."""
    dropped = list(function.params)[len(operands) :]
    pointers = [ir.Var(operand.name + "_data", operand.data.ty) for operand in operands]

    def declare(statement: Node) -> Node:
        source = statement.data.args[0] if isinstance(statement.data, ir.Call) else None
        if source is not None and any(source.same_as(buffer) for buffer in dropped):
            return tirx.Evaluate(0)
        return statement

    body = tvm_ffi.structural_map(body, (tirx.DeclBuffer, declare))
    declared = [
        tirx.DeclBuffer(operand, data=pointer) for operand, pointer in zip(operands, pointers, strict=True)
    ]
    done = tirx.Return(tirx.IntImm("int32", 0))
    return tirx.PrimFunc(pointers, sequence([*declared, body, done]), ir.PrimType("int32"))


def lower(schedule: Any, machine: Machine, symbol: str) -> Lowered:
    function = schedule.mod["main"]
    count = int(function.attrs["operand_count"])
    function = _apply(
        function,
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
    )
    # Unrolling comes first, so that the vectoriser sees which taps, phases and tails are constant.
    function = function.with_body(lower_guards(function.body))
    function = _apply(function, tirx.transform.UnrollLoop(), tirx.transform.StmtSimplify())
    library = Library()
    body, shared_bytes, thread_bytes = _place_scratch(vectorize(function.body, machine, library))
    if library.definitions:
        source = ir.StringImm("\n".join(library.definitions.values()))
        body = tirx.AttrStmt(0, "pragma_import_llvm", source, body)

    operands = list(function.params)[:count]
    options = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": machine.llvm_cpu}
    target = tvm.target.Target(options | {"mattr": list(machine.llvm_features), "cl-opt": _LLVM_OPTIONS})
    attributes = {"global_symbol": symbol, "target": target, "tirx.noalias": True}
    function = _with_pointers(function, operands, body).with_attrs(attributes)
    function = _apply(function, tirx.transform.ConvertSSA(), tirx.transform.LowerIntrin())
    module = tvm.get_global_func("target.build.llvm")(tvm.IRModule({symbol: function}), target)
    takes_status = operands[-1].name == STATUS
    sizes = tuple(_bytes(operand) for operand in operands[: count - takes_status])
    return Lowered(module, sizes, takes_status, shared_bytes, thread_bytes)
